"""Output tokens a second over HTTP, against the same engine called directly.

One worker has all the cores, which the router, Ray and this client must share with it. The
server's processes are suspended while the bare engine runs.
"""

import argparse
import asyncio
import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import aiohttp

from prefixserve.deploy.placement import Hardware
from prefixserve.workers.models.checkpoint import Checkpoint

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import interleave, print_table, spec_bench
from support.cluster import Server
from support.engines import REAL_MODEL, make_engine, make_request

MAX_TOKENS = 128


def bare_rate(engine, tokenizer, chats, streams, speculative):
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    fields = {"salt": uuid4().hex, "speculative": speculative}
    ends = frozenset([tokenizer.eos_token_id])
    waiting = [make_request(p, MAX_TOKENS, token_ids=ends, **fields) for p in reversed(prompts)]
    tokens, free, start = 0, streams, time.perf_counter()
    while waiting or not engine.idle:
        while waiting and free:
            engine.add(engine.prepare(waiting.pop()))
            free -= 1
        for output in engine.step():
            tokens += sum(len(delta.token_ids) for delta in output.deltas)
            free += output.finished
    return tokens / (time.perf_counter() - start)


async def http_rate(url, model, chats, streams, speculative):
    body = {"model": model, "temperature": 0, "max_tokens": MAX_TOKENS, "speculative": speculative}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": uuid4().hex}
    waiting = iter(chats)

    async def client(session):
        tokens = 0
        for chat in waiting:
            async with session.post(
                "/v1/chat/completions", json=body | {"messages": chat}
            ) as reply:
                reply.raise_for_status()
                last_event = (await reply.text()).split("\n\n")[-3]
            tokens += json.loads(last_event.removeprefix("data: "))["usage"]["completion_tokens"]
        return tokens

    async with aiohttp.ClientSession(url) as session:
        start = time.perf_counter()
        tokens = sum(await asyncio.gather(*(client(session) for _ in range(streams))))
        return tokens / (time.perf_counter() - start)


@contextmanager
def suspended(server):
    family = server.process.family()
    for process in family:
        process.suspend()
    try:
        yield
    finally:
        for process in family:
            process.resume()
        time.sleep(1)


def compare(server, engine, tokenizer, arguments, *work):
    def bare():
        with suspended(server):
            return bare_rate(engine, tokenizer, *work)

    def over_http():
        return asyncio.run(http_rate(server.url, arguments.model, *work))

    rates = interleave({"bare": bare, "http": over_http}, arguments.rounds)
    ratio = rates["http"] / rates["bare"]
    return [rates["bare"], rates["http"], ratio]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="A Spec-Bench file.")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--count", type=int, default=32, help="Evenly spaced questions.")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    texts = [question["turns"][0] for question in spec_bench(arguments.questions)]
    short = sorted(texts, key=len)[: len(texts) // 2]
    tokenizer = Checkpoint.open(arguments.model).tokenizer
    settings = {"device": "cpu", "threads": Hardware.local().node_cores[0], "kv_cache_gb": 2}
    engine = make_engine(arguments.model, **settings)
    rows = []
    with Server({"models": [{"model": arguments.model} | settings]}) as server:
        for name, pool, drafts in ("Spec-Bench", texts, True), ("Its shorter half", short, False):
            sample = [pool[i * len(pool) // arguments.count] for i in range(arguments.count)]
            chats = [[{"role": "user", "content": text}] for text in sample]
            figures = compare(
                server, engine, tokenizer, arguments, chats, arguments.streams, drafts
            )
            rows.append([name, "on" if drafts else "off", *figures])
    print_table(["Questions", "Drafts", "Bare, tokens/s", "HTTP, tokens/s", "Ratio"], rows)


if __name__ == "__main__":
    main()
