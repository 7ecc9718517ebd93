"""One-sequence decoding, drafts off, against transformers' `generate` in float32."""

import argparse
import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.engine_rates import (
    DECODE_TOKENS,
    PROMPT_TOKENS,
    decode_rate,
    plain_engine,
    random_prompt,
)
from bench.common.measure import interleave, print_table, seconds


def generate_rate(model, prompt):
    def generate(count):
        ids, length = torch.tensor([prompt]), {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(ids)
        return seconds(lambda: model.generate(ids, attention_mask=mask, do_sample=False, **length))

    return DECODE_TOKENS / (generate(1 + DECODE_TOKENS) - generate(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    engine = plain_engine(args.model, args.threads)
    peer = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    torch.set_num_threads(args.threads)
    arms = {
        "ours": lambda: decode_rate(engine, 1),
        "peer": lambda: generate_rate(peer, random_prompt(engine, PROMPT_TOKENS)),
    }
    ours, theirs = interleave(arms, args.rounds, warm_up=True).values()
    print_table(
        ["Tokens/s", "prefixserve", "transformers", "Ratio"],
        [["Decode, 1 sequence", ours, theirs, ours / theirs]],
    )


if __name__ == "__main__":
    main()
