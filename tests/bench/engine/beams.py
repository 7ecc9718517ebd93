"""Beam search of width 8 on a cold 512-token prompt, against transformers and against `n` = 8."""

import os
import random
import sys
from pathlib import Path

import torch
import transformers

from prefixserve.workers.common.protocol.requests import Beams

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table, seconds
from support.engines import REAL_MODEL, make_engine, make_request, run

WIDTH, PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 8, 512, 32, 3


def main():
    engine = make_engine(REAL_MODEL, threads=len(os.sched_getaffinity(0)), kv_cache_gb=1)
    peer = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    prompt = random.Random(0).choices(range(100, 10_000), k=PROMPT_TOKENS)

    def ours(**fields):
        request = make_request(prompt, NEW_TOKENS, n=WIDTH, salt=os.urandom(8).hex(), **fields)
        return seconds(lambda: run(engine, request))

    def theirs():
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return seconds(lambda: peer.generate(torch.tensor([prompt]), num_beams=WIDTH, **lengths))

    times = interleave(
        {
            "beams": lambda: ours(beams=Beams(WIDTH)),
            f"{WIDTH} samples": lambda: ours(temperature=1.0),
            "transformers' beams, in float32": theirs,
        },
        ROUNDS,
    )
    rows = [(name, taken, taken / times["beams"]) for name, taken in times.items()]
    print_table(["Run", "Seconds", "Over the beams'"], rows)


if __name__ == "__main__":
    main()
