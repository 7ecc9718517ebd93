"""This checkout's speed beside a release's: the bare engine, and streams over HTTP."""

import argparse
import asyncio
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table, spec_bench
from bench.release.releases import CHECKOUT, environment, export
from bench.serving.http_overhead import http_rate, suspended
from support.cluster import Server
from support.engines import REAL_MODEL

THREADS = len(os.sched_getaffinity(0))
ENGINE_WORK = {
    "Decode, 1 sequence": "decode_rate 1",
    "Decode, 16 sequences": "decode_rate 16",
    "Prefill of 512": "prefill_rate 512",
}
_ENGINE = """
import sys
sys.path.append(sys.argv[3])
import engine_rates
engine = engine_rates.plain_engine(sys.argv[1], int(sys.argv[2]))
for function, size in map(str.split, sys.stdin):
    print(getattr(engine_rates, function)(engine, int(size)), flush=True)
"""


def row(name, rates):
    return [name, rates["release"], rates["checkout"], rates["checkout"] / rates["release"]]


def engine_rows(sides, arguments):
    def rate(child, work):
        print(work, file=child.stdin, flush=True)
        return float(child.stdout.readline())

    def benchmarks_of(tree):
        """Each side runs its own copy of engine_rates.py, wherever that commit kept it."""
        return next((tree / "tests").rglob("engine_rates.py")).parent

    command = [sys.executable, "-c", _ENGINE, arguments.model, str(THREADS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        children = {
            side: stack.enter_context(
                subprocess.Popen(
                    [*command, tree / "tests"],
                    cwd=benchmarks_of(tree),
                    env=os.environ | env,
                    **pipes,
                )
            )
            for side, (tree, env) in sides.items()
        }
        for name, work in ENGINE_WORK.items():
            arms = {side: partial(rate, child, work) for side, child in children.items()}
            yield row(name, interleave(arms, 3 * arguments.rounds, warm_up=True))


def http_row(sides, arguments):
    texts = sorted((each["turns"][0] for each in spec_bench(arguments.questions)), key=len)
    chats = [[{"role": "user", "content": text}] for text in texts[: len(texts) // 2 : 4]]
    settings = {"models": [{"model": arguments.model, "device": "cpu", "threads": THREADS}]}

    def rate(server, other):
        with suspended(other):
            return asyncio.run(http_rate(server.url, arguments.model, chats, 16, True))

    old, new = (Server(settings, env=env) for _, env in sides.values())
    with old, new:
        arms = {"release": partial(rate, old, new), "checkout": partial(rate, new, old)}
        return row("16 streams over HTTP", interleave(arms, arguments.rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("questions", help="A Spec-Bench file.")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        tree = export(arguments.commit, scratch)
        sides = {"release": (tree, environment(tree)), "checkout": (CHECKOUT, {})}
        rows = [*engine_rows(sides, arguments), http_row(sides, arguments)]
    print_table(["Tokens a second", arguments.commit, "This checkout", "Ratio"], rows)


if __name__ == "__main__":
    main()
