"""16 streams over HTTP through transformers' modules, against vLLM on the same cores.

The servers run one after the other. Ours has drafts off, as vLLM has by default.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure, print_table, seconds
from bench.common.vllm_peer import add_vllm_arguments, vllm_server
from support.cluster import Server

STREAMS, PROMPT_TOKENS, ANSWER_TOKENS = 16, 32, 96


def tokens_a_second(server, args):
    def ask(seed):
        numbers = random.Random(seed)
        prompts = [numbers.choices(range(100, 30000), k=PROMPT_TOKENS) for _ in range(STREAMS)]
        body = {"model": args.model, "prompt": prompts, "max_tokens": ANSWER_TOKENS}
        body |= {"temperature": 0, "ignore_eos": True}
        reply = server.http.post("/v1/completions", json=body, timeout=600).raise_for_status()
        assert reply.json()["usage"]["completion_tokens"] == STREAMS * ANSWER_TOKENS

    def timed(seed):
        return STREAMS * ANSWER_TOKENS / seconds(lambda: ask(seed))

    ask(-1)
    return Figure(tuple(map(timed, range(2, 2 + args.rounds))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    add_vllm_arguments(parser)
    args = parser.parse_args()
    model = {"model": args.model, "model_impl": "transformers", "speculation": {"drafter": "none"}}
    with Server({"models": [model]}) as server:
        ours = tokens_a_second(server, args)
    with vllm_server(args) as server:
        theirs = tokens_a_second(server, args)
    header = ["Output tokens/s", "Through transformers", "vLLM", "Ratio"]
    print_table(header, [["16 streams over HTTP", ours, theirs, ours / theirs]])


if __name__ == "__main__":
    main()
