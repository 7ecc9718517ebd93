"""Streams under repeated worker kills, each compared with an uninterrupted run of itself."""

import argparse
import asyncio
import sys
import time
from pathlib import Path

import openai
from measure import print_table, spec_bench

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.cluster import Server, kill
from support.engines import REAL_MODEL

SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 8}
KINDS = [
    {"temperature": 0},
    {"temperature": 1, "top_p": 0.9, "frequency_penalty": 0.5},
    {"temperature": 0.8, "stop": [". The", "\n\n1"], "logprobs": True},
    {"temperature": 0.8, "n": 2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    {"extra_body": {"use_beam_search": True, "beam_width": 2}},
]


async def answer(client, request):
    """Each choice's text, logprobs and finish reason, and the usage; None if it was lost."""
    choices = {}
    try:
        async for chunk in await client.chat.completions.create(**request):
            for choice in chunk.choices:
                text, logprobs, _ = choices.get(choice.index, ("", [], None))
                logprobs += [t.logprob for t in choice.logprobs.content] if choice.logprobs else []
                text += choice.delta.content or ""
                choices[choice.index] = text, logprobs, choice.finish_reason
    except openai.APIError as error:
        print("lost:", error, file=sys.stderr)
        return None
    return choices, chunk.usage.prompt_tokens, chunk.usage.completion_tokens


async def run(server, requests, streams, kills):
    """The requests go in equal waves. In each, a worker is killed while it streams."""
    client, slots, answers = server.async_client(), asyncio.Semaphore(streams), []

    async def limited(request):
        async with slots:
            return await answer(client, request)

    size = -(-len(requests) // max(1, kills))
    for start in range(0, len(requests), size):
        await asyncio.to_thread(server.wait_for_workers, None, 2)
        tokens = server.metric("generation_tokens_total")
        wave = asyncio.gather(*map(limited, requests[start : start + size]))
        if kills:
            while server.metric("generation_tokens_total") < tokens + 5 * size:
                await asyncio.sleep(0.1)
            kill(max(server.workers(), key=lambda worker: worker["requests_running"]))
        answers += await wave
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="A Spec-Bench file.")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--streams", type=int, default=50, help="At once.")
    parser.add_argument("--max-tokens", type=int, default=32)
    arguments = parser.parse_args()

    texts = [question["turns"][0][:200] for question in spec_bench(arguments.questions)]
    common = {"model": arguments.model, "max_tokens": arguments.max_tokens}
    common |= {"stream": True, "stream_options": {"include_usage": True}}
    requests = [
        common
        | {"messages": [{"role": "user", "content": texts[n % len(texts)]}], "seed": n}
        | KINDS[n % len(KINDS)]
        for n in range(arguments.requests)
    ]
    with Server({"models": [{"model": arguments.model, "workers": 2}]}) as server:
        start = time.perf_counter()
        found = asyncio.run(run(server, requests, arguments.streams, arguments.kills))
        elapsed_s, moved = time.perf_counter() - start, server.metric("failovers_total")
        counted = server.metric("generation_tokens_total")
        expected = asyncio.run(run(server, requests, arguments.streams, 0))
    lost = found.count(None)
    different = sum(a is not None and a != b for a, b in zip(found, expected, strict=True))
    miscounted = counted - sum(each[2] for each in found if each)
    print_table(
        ["Streams", "Kills", "Moved", "Lost", "Different", "Tokens miscounted", "Seconds"],
        [
            [
                len(found),
                arguments.kills,
                int(moved),
                lost,
                different,
                int(miscounted),
                int(elapsed_s),
            ]
        ],
    )
    sys.exit(bool(lost or different or miscounted))


if __name__ == "__main__":
    main()
