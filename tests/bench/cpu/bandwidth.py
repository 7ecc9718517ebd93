"""The share of the memory's bandwidth that one decoding sequence uses.

A shared host's bandwidth changes by the second, so passes over plain memory alternate with steps.
"""

import argparse
import os
import sys
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.engine_rates import PROMPT_TOKENS, decoding, plain_engine
from bench.common.limits import matrices_of_a_token, packed_bytes, probe
from bench.common.measure import Figure, print_table, save_json, seconds

STEPS = 3


def step_bytes(decoder):
    """Return the bytes that a step reads: matrices, the experts of one token, and the KV."""
    matrices = decoder.embeddings.output, *matrices_of_a_token(decoder)
    return sum(map(packed_bytes, matrices)) + PROMPT_TOKENS * decoder.block_bytes(1)


def bandwidth_share(engine, bandwidth, turns):
    """Return the engine's bytes a second, and the machine's just before and after each turn."""
    read = STEPS * step_bytes(engine.runner.decoder)
    ours = []
    machine = [bandwidth()]
    with decoding(engine, 1):
        for _ in range(turns):
            ours.append(read / seconds(lambda: [engine.step() for _ in range(STEPS)]))
            machine.append(bandwidth())
    around = [(before + after) / 2 for before, after in pairwise(machine)]
    return Figure(tuple(ours)), Figure(tuple(around))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=21)
    parser.add_argument("--json", help="where to save every turn")
    args = parser.parse_args()

    with probe(args.threads) as (limits, bandwidth):
        results = {
            model: bandwidth_share(plain_engine(model, args.threads), bandwidth, args.turns)
            for model in args.models
        }
    save_json(args.json, {"best": limits.bytes_per_s, "ours and the machine's": results})
    print(f"At their best, the machine's limits are {limits}\n")
    rows = [
        [model, f"{ours.median / 1e9:.1f}", f"{machine.median / 1e9:.1f}", f"{ours / machine:.0%}"]
        for model, (ours, machine) in results.items()
    ]
    print_table(["Model", "Our GB/s", "The machine's", "Share"], rows)


if __name__ == "__main__":
    main()
