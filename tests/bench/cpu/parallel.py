"""Two ranks of one thread beside one rank of two: their speed, their memory and their bits."""

import argparse
import os
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil

from prefixserve.workers.common.gc_tuning import calm_collector
from prefixserve.workers.parallel.group import Leader
from prefixserve.workers.parallel.launching import RankLauncher

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.engine_rates import decode_rate, prefill_rate
from bench.common.measure import interleave, print_table, save_json
from support.engines import answer
from support.ranks import ForkingLauncher, engine_on

SETTINGS = {"kv_cache_gb": 0.25, "max_step_tokens": 128, "speculation": {"drafter": "none"}}
WORKLOADS = {
    "Decode, 1 sequence": partial(decode_rate, sequences=1, prompt=17, tokens=12),
    "Decode, 8 sequences": partial(decode_rate, sequences=8, prompt=5, tokens=6),
    "Prefill, 128 tokens": partial(prefill_rate, length=128),
}


def load(pids, *arguments, **settings):
    """Return an engine, and the GiB that it added to each process, buffers included."""

    def resident():
        usages = [psutil.Process(pid).memory_info() for pid in pids]
        return [usage.rss - usage.shared for usage in usages]

    before = resident()
    engine = engine_on(*arguments, **SETTINGS, **settings)
    return engine, [(now - then) / 2**30 for now, then in zip(resident(), before, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--gloo", action="store_true", help="exchange as between two machines")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json")
    args = parser.parse_args()

    launcher = ForkingLauncher("another machine" if args.gloo else RankLauncher.machine)
    with closing(Leader(2, launcher)) as leader:
        one, [whole] = load([os.getpid()], None, args.model, threads=2)
        two, held = load([os.getpid(), launcher.processes[0].pid], leader, args.model)
        calm_collector()
        first, second = (answer(each, range(100, 108), 4, logprobs=20) for each in (one, two))
        assert first == second, "the bits differ"
        rates = {
            name: interleave({"one": partial(rate, one), "two": partial(rate, two)}, args.rounds)
            for name, rate in WORKLOADS.items()
        }
    rows = [(name, r["one"], r["two"], r["two"] / r["one"]) for name, r in rates.items()]
    print_table(["Tokens/s", "One rank", "Two ranks", "Ratio"], rows)
    shares = " and ".join(f"{each:.2f} GiB ({each / whole:.2f})" for each in held)
    print(f"One rank holds {whole:.2f} GiB, and two hold {shares}. Their logprobs are equal.")
    save_json(args.json, {"model": args.model, "rates": rates, "one_gib": whole, "two_gib": held})


if __name__ == "__main__":
    main()
