"""The bare engine, drafts off, against llama.cpp's own benchmarks on the same GGUF files."""

import argparse
import json
import os
import shlex
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.engine_rates import PROMPT_TOKENS, decode_rate, plain_engine, prefill_rate
from bench.common.limits import probe
from bench.common.llama_cpp import FLASH_ATTENTION, LlamaCpp, best_options, model_files
from bench.common.measure import interleave, print_table, save_json
from bench.cpu.bandwidth import bandwidth_share

SINGLE, BATCH, PREFILL = "Decode, 1 sequence", "Decode, 16 sequences", "Prefill of 512"
SINGLE_STEPS, BATCH_STEPS = 32, 12
REPACKING = ["--repack 1", "--repack 0"]
CHOICES = {
    SINGLE: [FLASH_ATTENTION, REPACKING],
    BATCH: [FLASH_ATTENTION, ["--repack", "--no-repack"]],
    PREFILL: [FLASH_ATTENTION, REPACKING, ["-ub 512", "-ub 128"]],
}
# The peer feeds random tokens, so ours are nearly random too: likely ones would use fewer experts.
OURS = {
    SINGLE: partial(decode_rate, sequences=1, tokens=SINGLE_STEPS, temperature=100.0),
    BATCH: partial(decode_rate, sequences=16, tokens=BATCH_STEPS, temperature=100.0),
    PREFILL: partial(prefill_rate, length=512),
}


def peer_rate(peer, work, options):
    if work == SINGLE:
        return peer.decode_rate(options, 1, PROMPT_TOKENS, SINGLE_STEPS)
    if work == BATCH:  # it computes one prompt, and each sequence gets a copy of the KV
        return peer.decode_rate(f"{options} -pps --no-kv-unified", 16, PROMPT_TOKENS, BATCH_STEPS)
    return peer.prefill_rate(options, 512)


def search(peer, work, path):
    """Return the peer's fastest options for one kind of work on one file."""
    (file,) = model_files([path])
    return best_options(lambda tried: peer_rate(peer, work, f"{file} {tried}"), CHOICES[work])


def compare(args, peer, settings, path, bandwidth):
    """Time both sides on one file, for each kind of work in `settings`."""
    engine, results = plain_engine(path, args.threads), {}
    for work, options in settings.items():
        theirs = partial(peer_rate, peer, work, f"-m {shlex.quote(path)} {options}")
        arms = {"peer": theirs, "ours": partial(OURS[work], engine)}
        results[work] = interleave(arms, args.rounds) | {"peer options": options}
    ours, machine = bandwidth_share(engine, bandwidth, turns=9)
    results[SINGLE]["share"] = ours / machine
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the folder of llama-bench and llama-batched-bench")
    parser.add_argument("gguf", nargs="+", help="the peer's settings are searched for each")
    parser.add_argument("--peer-options", nargs=3, help="for each work, in place of the search")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--json", type=Path, help="where to save every round, beside those of other files"
    )
    args = parser.parse_args()

    peer, results = LlamaCpp(args.peer, args.threads), {}
    saved = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    with probe(args.threads) as (_, bandwidth):
        for path in args.gguf:
            found = args.peer_options or [search(peer, work, path) for work in OURS]
            settings = dict(zip(OURS, found, strict=True))
            results[Path(path).stem] = compare(args, peer, settings, path, bandwidth)
            save_json(args.json, saved | results)

    rows = []
    for work in OURS:
        for model, by_work in results.items():
            rates = by_work[work]
            share = f"{rates['share'].median:.0%}" if "share" in rates else ""
            ratio = rates["ours"] / rates["peer"]
            rows.append([work, model, rates["ours"], rates["peer"], ratio, share])
    print_table(["Work", "Model", "prefixserve", "llama.cpp", "Ratio", "Of bandwidth"], rows)


if __name__ == "__main__":
    main()
