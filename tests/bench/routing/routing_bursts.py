"""How two real workers share two kinds of burst, which an even split would finish soonest."""

import argparse
import asyncio
import sys
import time
from collections import defaultdict
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import print_table, save_json
from support.cluster import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RNG = Random(0)


def tokens(count):
    return [RNG.randrange(100, 40_000) for _ in range(count)]


async def burst(client, prompts, max_tokens, **extra):
    """For each worker that got any: how many it served, and when it finished."""
    started, ends_s = time.perf_counter(), defaultdict(list)

    async def one(prompt):
        response = await client.completions.with_raw_response.create(
            model=MODEL, prompt=prompt, max_tokens=max_tokens, temperature=0, extra_body=extra
        )
        ends_s[response.headers["x-worker-id"]].append(time.perf_counter() - started)

    await asyncio.gather(*map(one, prompts))
    return sorted(((len(each), round(max(each), 1)) for each in ends_s.values()), reverse=True)


async def shared_prefix(client):
    """32 requests with one cached prefix of 256 tokens, and 128 tokens of output."""
    prefix = tokens(256)
    await burst(client, [prefix + tokens(8)], 1)
    return await burst(client, [prefix + tokens(8) for _ in range(32)], 128, ignore_eos=True)


async def long_after_beams(client):
    """Two unrelated prompts of 6,000 tokens, after costly searches on one of the workers."""
    prefix = tokens(256)
    for _ in range(2):
        await burst(client, [prefix], 32, use_beam_search=True, beam_width=16, ignore_eos=True)
    return await burst(client, [tokens(6000), tokens(6000)], 1)


async def run(server, rounds):
    async with server.async_client() as client:
        cases = shared_prefix, long_after_beams
        return {case.__name__: [await case(client) for _ in range(rounds)] for case in cases}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--json")
    options = parser.parse_args()
    model = {"model": MODEL, "workers": 2, "threads": 1, "kv_cache_gb": 0.5}
    with Server({"models": [model], "log_requests": False}) as server:
        server.wait_for_workers(MODEL, 2)
        results = asyncio.run(run(server, options.rounds))
    rows = [
        (case, ", ".join(f"{count} in {end_s} s" for count, end_s in shares))
        for case, rounds in results.items()
        for shares in rounds
    ]
    print_table(("Case", "Each worker's requests"), rows)
    save_json(options.json, results)


if __name__ == "__main__":
    main()
