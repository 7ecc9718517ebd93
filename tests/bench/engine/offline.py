"""Output tokens a second of `LLM.generate`, against the same prompts sent at once over HTTP."""

import argparse
import asyncio
import os
import sys
import time
from pathlib import Path
from uuid import uuid4

import aiohttp

from prefixserve import LLM, SamplingParams

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table, spec_bench
from bench.serving.http_overhead import suspended
from support.cluster import Server
from support.engines import REAL_MODEL

FIELDS = {"temperature": 0, "max_tokens": 32}
PROMPT_CHARACTERS = 160


def offline_tokens(llm, texts):
    salt = uuid4().hex
    prompts = [{"prompt": text, "cache_salt": salt} for text in texts]
    outputs = llm.generate(prompts, SamplingParams(**FIELDS), use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs)


async def http_tokens(url, texts):
    async def ask(session, body):
        async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
            return (await reply.json())["usage"]["completion_tokens"]

    fields = FIELDS | {"cache_salt": uuid4().hex}
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*(ask(session, fields | {"prompt": t}) for t in texts)))


def rate(tokens):
    start = time.perf_counter()
    return tokens() / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="A Spec-Bench file.")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    turns = [turn for each in spec_bench(arguments.questions) for turn in each["turns"]]
    texts = [turn[:PROMPT_CHARACTERS] for turn in turns[: arguments.prompts]]
    settings = {"model": arguments.model, "device": "cpu", "threads": len(os.sched_getaffinity(0))}

    def offline():
        with suspended(server):
            return rate(lambda: offline_tokens(llm, texts))

    def over_http():
        return rate(lambda: asyncio.run(http_tokens(server.url, texts)))

    with Server({"models": [settings]}) as server, LLM(**settings) as llm:
        rates = interleave({"llm": offline, "http": over_http}, arguments.rounds)
    row = [len(texts), rates["llm"], rates["http"], rates["llm"] / rates["http"]]
    print_table(["Prompts", "LLM, tokens/s", "HTTP, tokens/s", "Ratio"], [row])


if __name__ == "__main__":
    main()
