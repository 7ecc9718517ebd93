"""Decoding through transformers' modules, against the native path and perhaps vLLM."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.engine_rates import decode_rate, plain_engine, prefill_rate
from bench.common.measure import Figure, interleave, print_table

PROMPT_TOKENS, DECODE_TOKENS = 32, 24
# Prints vLLM's tokens a second for 16 sequences, once for each round. The prompts are cached.
VLLM = f"""
import sys, time
from vllm import LLM, SamplingParams
llm = LLM(sys.argv[1], max_model_len=512, max_num_seqs=16)
prompts = [{{"prompt_token_ids": list(range(n, n + {PROMPT_TOKENS}))}} for n in range(100, 116)]
def timed(tokens):
    start = time.perf_counter()
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start
timed(4)
for _ in range(int(sys.argv[2])):
    print("rate", 16 * {DECODE_TOKENS} / (timed(1 + {DECODE_TOKENS}) - timed(1)), flush=True)
"""


def vllm_rates(python, model, rounds):
    """vLLM runs before our engines exist, since idle engines spin."""
    output = subprocess.check_output([*python.split(), "-c", VLLM, model, str(rounds)], text=True)
    return Figure(tuple(float(x.split()[1]) for x in output.splitlines() if x.startswith("rate ")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm", help="the command that runs the Python of vLLM's environment")
    args = parser.parse_args()

    peer = args.vllm and vllm_rates(args.vllm, args.model, args.rounds)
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
    if peer:
        ours = rows[0][2]
        header = ["Tokens/s", "vLLM", "Through transformers", "Ratio"]
        print_table(header, [["Decode of 16", peer, ours, ours / peer]])


if __name__ == "__main__":
    main()
