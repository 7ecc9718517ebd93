"""Decoding through transformers' modules, against the native path."""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.engine_rates import decode_rate, plain_engine, prefill_rate
from bench.common.measure import interleave, print_table

PROMPT_TOKENS, DECODE_TOKENS = 32, 24


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    ways = ("native", "transformers")
    engines = {way: plain_engine(args.model, args.threads, model_impl=way) for way in ways}
    work = {
        "Decode of 16": lambda engine: decode_rate(engine, 16, PROMPT_TOKENS, DECODE_TOKENS),
        "Decode of 1": lambda engine: decode_rate(engine, 1, PROMPT_TOKENS, DECODE_TOKENS),
        "Prefill of 512": lambda engine: prefill_rate(engine, 512),
    }
    rows = []
    for name, rate in work.items():
        arms = {
            way: lambda engine=engine, rate=rate: rate(engine) for way, engine in engines.items()
        }
        native, generic = interleave(arms, args.rounds).values()
        rows.append([name, native, generic, generic / native])
    print_table(["Tokens/s", "Native", "Through transformers", "Ratio"], rows)


if __name__ == "__main__":
    main()
