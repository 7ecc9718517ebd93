"""Two pipeline stages of one thread, beside one worker of two threads or two tensor-parallel ranks.

To put the second process on another host, give this host's address and a command that runs a
program there, with the same Python and the same model:

    pipeline.py --arms stages tensor --work stream --host 10.0.0.1 --follower-prefix "ssh other"
"""

import argparse
import random
import shlex
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from prefixserve.configs.engine import EngineSettings
from prefixserve.workers.building.assembly import build_engine
from prefixserve.workers.building.footprint import stage_shares
from prefixserve.workers.common.gc_tuning import calm_collector
from prefixserve.workers.common.transport.codec import pack
from prefixserve.workers.parallel.group import Leader
from prefixserve.workers.parallel.launching import RankLauncher

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.engine_rates import prefill_rate, random_prompt
from bench.common.measure import interleave, print_table, seconds
from support.engines import answer, make_request

ARMS = {
    "stages": ("Two stages", {"pipeline_parallel_size": 2, "threads": 1}),
    "one": ("One worker", {"threads": 2}),
    "tensor": ("Two ranks", {"tensor_parallel_size": 2, "threads": 1}),
}
FOLLOWER = "prefixserve.workers.serving.follower"


class Elsewhere(RankLauncher):
    """Starts followers through a command such as `ssh HOST` or `ip netns exec NAME`."""

    machine = "the leader's"  # Followers give another name, and so share no memory with it.

    def __init__(self, host, prefix):
        self.host = host
        self._command = [*shlex.split(prefix), sys.executable, "-P", "-m", FOLLOWER]

    def start(self, join_info):
        process = Process(self._command, stdin=subprocess.PIPE)
        with process.stdin as pipe:
            pipe.write(pack(join_info))
        return process


class Process(subprocess.Popen):
    def alive(self):
        return self.poll() is None


def decode_rate(engine, streams, tokens):
    """Tokens a second of all streams together, from when each has begun to decode."""
    prompts = [random_prompt(engine, 17, random.Random(seed)) for seed in range(streams)]
    requests = [make_request(prompt, 1000) for prompt in prompts]
    for request in requests:
        engine.add(engine.prepare(request))
    waiting = {request.id for request in requests}
    while waiting:
        waiting -= {output.request_id for output in engine.step()}
    outputs = []

    def decode(count):
        outputs.clear()
        while len(outputs) < count * streams:
            outputs.extend(engine.step())

    decode(2)  # The micro-batches even out.
    taken = seconds(partial(decode, tokens))
    for request in requests:
        engine.cancel(request.id)
    while not engine.idle:
        engine.step()
    return len(outputs) / taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=["stages", "one"])
    parser.add_argument("--work", nargs="+", choices=["stream", "streams", "crowd", "prefill"])
    parser.add_argument("--prompt-tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--host", help="the address at which the other host reaches this one")
    parser.add_argument("--follower-prefix", default="")
    args = parser.parse_args()
    length = args.prompt_tokens
    workloads = {
        "stream": ("Decode, 1 stream", partial(decode_rate, streams=1, tokens=12)),
        "streams": ("Decode, 16 streams", partial(decode_rate, streams=16, tokens=10)),
        "crowd": ("Decode, 64 streams", partial(decode_rate, streams=64, tokens=6)),
        "prefill": (f"Prefill, {length:,} tokens", partial(prefill_rate, length=length)),
    }
    common = {"model": args.model, "device": "cpu", "speculation": {"drafter": "none"}}

    with ExitStack() as stack:
        engines = {}
        for arm in args.arms:
            settings = EngineSettings(**common, **ARMS[arm][1])
            launcher = Elsewhere(args.host, args.follower_prefix) if args.host else None
            leader = stack.enter_context(closing(Leader(settings.ranks, launcher)))
            engines[arm] = build_engine(settings, leader=leader)
        calm_collector()
        answers = [answer(each, range(100, 108), 2, logprobs=20) for each in engines.values()]
        assert answers == answers[:1] * len(answers), "the bits differ"
        rows = []
        for title, rate in map(workloads.get, args.work or workloads):
            arms = {arm: partial(rate, engine) for arm, engine in engines.items()}
            first, *others = interleave(arms, args.rounds).values()
            rows.append([title, first, *others, *(first / other for other in others)])
    titles = [ARMS[arm][0] for arm in args.arms]
    print_table(["Tokens/s", *titles, *(f"Ratio to {each.lower()}" for each in titles[1:])], rows)
    if "stages" in engines:
        decoder = engines["stages"].runner.local.decoder
        shares = " and ".join(f"{share:.2f}" for share in stage_shares(decoder.model, 2))
        print(f"The stages hold {shares} of the weights, cut at layer {decoder.stage.edges[1]}.")


if __name__ == "__main__":
    main()
