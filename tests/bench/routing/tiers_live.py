"""What the tiers save on a real server, each figure beside the same work without them."""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure, interleave, save_json, seconds
from support.cluster import Server, kill, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKEN_GB = 23040 / 2**30
PREFIX, CHAT_CACHE = 4096, 2048
WORDS = "time year way day man world life hand part child eye place work week case point".split()  # noqa: SIM905
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}
rng = Random(0)


def tokens(count):
    return rng.choices(range(100, 40000), k=count)


def says(rng, words):
    return {"role": "user", "content": " ".join(rng.choices(WORDS, k=words))}


def first_token_s(server, prefix, cached):
    """Of the prefix and 8 new tokens."""
    started = time.perf_counter()
    reply = server.client.completions.create(model="long", prompt=prefix + tokens(8), max_tokens=1)
    assert reply.usage.prompt_tokens_details.cached_tokens == cached
    return time.perf_counter() - started


def drop_from_page_cache(folder):
    for path in Path(folder).glob("v1/pages/*/*"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def prefixes(server, folder):
    """The device holds one prefix, so two in turn evict each other."""
    both = tokens(PREFIX), tokens(PREFIX)
    cold = [first_token_s(server, prefix, 0) for prefix in both]
    host = [first_token_s(server, prefix, PREFIX) for prefix in both * 3]
    [old] = server.workers("long")
    kill(old)
    wait_for(lambda: [each for each in server.workers("long") if each["pid"] != old["pid"]], 200)
    drop_from_page_cache(folder)
    disk = [first_token_s(server, prefix, PREFIX) for prefix in both]
    return {"cold_s": Figure(cold), "host_s": Figure(host), "disk_s": Figure(disk)}


async def converse(client, model):
    """8 chats take 8 turns, two at a time, and grow from 700 to about 1,050 tokens."""
    rng, slots = Random(1), asyncio.Semaphore(2)
    chats = [[says(rng, 670)] for _ in range(8)]

    async def turn(chat, follow_up):
        async with slots:
            reply = await client.chat.completions.create(
                model=model, messages=chat, max_tokens=16, **GREEDY
            )
        chat += [{"role": "assistant", "content": reply.choices[0].message.content}, follow_up]
        return reply.usage.total_tokens

    started = time.perf_counter()
    for _ in range(8):
        lengths = await asyncio.gather(*[turn(chat, says(rng, 20)) for chat in chats])
    return time.perf_counter() - started, sum(lengths), chats


def chats(server):
    plain, tiered = (asyncio.run(converse(server.async_client(), m)) for m in ("plain", "tiered"))
    assert plain[2] == tiered[2]
    return {"without_s": plain[0], "with_s": tiered[0], "kv_over_cache": plain[1] / CHAT_CACHE}


def nothing_reused(server):
    def batch(model):
        create, prompts = server.client.completions.create, [tokens(384) for _ in range(4)]
        return seconds(lambda: create(model=model, prompt=prompts, max_tokens=16, **GREEDY))

    times = interleave({name: partial(batch, name) for name in ("plain", "tiered")}, 7, True)
    return times | {"ratio": times["plain"] / times["tiered"]}


def longest_pause(server, model):
    """The worker that streams a chat is killed after its fifth chunk."""
    chat, texts, times = [says(Random(2), 3970)], [], []
    create = server.client.chat.completions.create
    for chunk in create(model=model, messages=chat, max_tokens=60, stream=True, **GREEDY):
        if chunk.choices and chunk.choices[0].delta.content:
            texts.append(chunk.choices[0].delta.content)
            times.append(time.perf_counter())
            if len(times) == 5:
                kill(max(server.workers(model), key=lambda worker: worker["requests_running"]))
    assert server.metric("failovers_total", model=model) > 0
    return max(end - start for start, end in pairwise(times)), "".join(texts)


async def from_a_peer():
    """Two workers in this process, over TCP, since a router would not fetch from an idle one."""
    from prefixserve.workers.common.protocol.peers import Fetch
    from support.engines import make_engine, make_request
    from support.tiered import Worker

    async def timed(worker, request, cached):
        started = time.perf_counter()
        assert (await worker.run(request)).prefill.cached_tokens == cached
        return time.perf_counter() - started

    request, fetched = make_request(tokens(PREFIX + 8), 1), []
    engines = [make_engine(MODEL, threads=2, kv_cache_gb=0.2) for _ in range(2)]
    async with Worker(engines[0]) as source, Worker(engines[1]) as worker:
        cold_s = await timed(source, request, 0)
        for _ in range(5):
            fetching = replace(request, fetch=Fetch(source.peer, PREFIX // 16))
            fetched.append(await timed(worker, fetching, PREFIX))
            await worker.forget()
    return {"cold_s": cold_s, "peer_s": Figure(fetched)}


def model(name, cache_tokens, folder=None, **settings):
    settings |= {"model": MODEL, "served_model_name": name, "kv_cache_gb": cache_tokens * TOKEN_GB}
    tiers = {"kv_host_gb": 0.3, "kv_disk": {"path": folder, "gb": 2}} if folder else {}
    return settings | tiers


def reuse(root):
    yield "peer", asyncio.run(from_a_peer())
    alone = {"workers": 1, "threads": 2}
    models = [
        model("long", PREFIX + 40, f"{root}/long", **alone),
        model("plain", CHAT_CACHE, **alone),
        model("tiered", CHAT_CACHE, f"{root}/chats", **alone),
    ]
    with Server({"models": models, "encoders": []}) as server:
        yield "prefix", prefixes(server, f"{root}/long")
        yield "nothing_reused", nothing_reused(server)
        yield "chats", chats(server)


def failover(root):
    pair = {"workers": 2, "threads": 2, "speculation": {"drafter": "none"}}
    models = [model("plain", 4200, **pair), model("tiered", 4200, root, **pair)]
    with Server({"models": models, "encoders": []}) as server:
        yield "without_s", (without := longest_pause(server, "plain"))[0]
        yield "with_s", (tiered := longest_pause(server, "tiered"))[0]
    assert without[1] == tiered[1]


def main():
    parts = {"reuse": reuse, "failover": failover}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--json")
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as root:
        for name, figures in parts[arguments.part](root):
            results[name] = figures
            print(name, json.dumps(figures, default=lambda each: format(each, ".3f")), flush=True)
            save_json(arguments.json, results)


if __name__ == "__main__":
    main()
