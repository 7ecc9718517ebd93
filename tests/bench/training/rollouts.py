"""GRPO's rollouts, 32 prompts with 8 samples each, over HTTP as TRL asks for them, against vLLM.

The servers run one after the other, each with processed logprobs and all the cores.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from bench.common.measure import Figure, print_table, seconds
from bench.common.vllm_peer import add_vllm_arguments, vllm_server
from prefixserve.workers.models.checkpoint import Checkpoint
from support.cluster import Server

PROMPTS, SAMPLES = 32, 8


def prompts(model, seed):
    """Return chats of arithmetic questions as token ids. No two rounds share a question."""
    tokenizer = Checkpoint.open(model).tokenizer
    numbers = random.Random(seed)
    question = "A shop has {} boxes of {} pens, and sells {} pens. How many pens are left?"
    questions = [question.format(*numbers.sample(range(10, 99), 3)) for _ in range(PROMPTS)]
    chats = [[{"role": "user", "content": each}] for each in questions]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def tokens_a_second(server, args):
    def ask(prompt_ids, max_tokens):
        body = {"model": args.model, "prompt": prompt_ids, "n": SAMPLES, "max_tokens": max_tokens}
        body |= {"temperature": 1.0, "logprobs": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        reply = server.http.post("/v1/completions", json=body, timeout=600).raise_for_status()
        lengths = [len(choice["token_ids"]) for choice in reply.json()["choices"]]
        assert lengths == [max_tokens] * SAMPLES * len(prompt_ids)

    def timed(seed):
        prompt_ids = prompts(args.model, seed)
        return PROMPTS * SAMPLES * args.tokens / seconds(lambda: ask(prompt_ids, args.tokens))

    ask(prompts(args.model, -1)[:4], 3)
    return Figure(tuple(map(timed, range(2, 2 + args.rounds))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16, help="the length of every answer")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--servers", nargs="+", default=["prefixserve", "vllm"])
    add_vllm_arguments(parser)
    args = parser.parse_args()
    model = {"model": args.model, "requests": {"logprobs_mode": "processed_logprobs"}}
    rows = []
    for name in args.servers:
        if name == "vllm":
            starting = vllm_server(args, "--logprobs-mode", "processed_logprobs")
        else:
            starting = Server({"models": [model]})
        with starting as server:
            rows.append((name, tokens_a_second(server, args)))
    print_table(["Server", "Output tokens a second"], rows)


if __name__ == "__main__":
    main()
