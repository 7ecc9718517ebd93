"""Coding agents on two real workers of one core each, behind our router, Ray's and vllm-router.

Some conversations of a trace are scaled down: each block of the trace becomes 16 words of one
token, answers shrink alike, and the requests keep their order and their relative times. Together
the conversations hold four times what the two caches do. Each round has words of its own.

`ours` and `ray` run on workers without tiers, and `ours_disk` and `ray_disk` on workers with a disk
tier each. Ray's router picks between stand-ins, as in routing_live.py, and its time is not counted.
`vllm` needs --vllm-python and --router-python. It runs before our server starts, so that neither
takes time from the other while idle.
"""

import argparse
import asyncio
import json
import logging
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from pathlib import Path
from random import Random
from statistics import mean
from types import SimpleNamespace

import httpx
from transformers import AutoTokenizer

from prefixserve.deploy.simulator.trace import read_trace

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure, print_table
from bench.common.vllm_peer import add_vllm_arguments, vllm_server
from bench.routing.routing_live import BLOCK, MODEL, ray_stand_ins, settings
from support.cluster import Endpoint, Process, Server, free_port, wait_for

ARMS = ("ours", "ray", "ours_disk", "ray_disk", "vllm")
KV_PER_CACHE = 4
VLLM_BLOCK = 32  # the least that its CPU attention takes


def scaled_down(path, conversations, seconds):
    """Requests with `at_s`, `blocks` (ids), `tokens` and `output`. Lines need a `conversation`."""
    shrink = read_trace(path).block_size // BLOCK
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    kept = sorted({line["conversation"] for line in lines})[:conversations]
    lines = [line for line in lines if line["conversation"] in kept]
    first, last = (pick(line["timestamp"] for line in lines) for pick in (min, max))
    return [
        SimpleNamespace(
            at_s=(line["timestamp"] - first) / (last - first) * seconds,
            blocks=line["hash_ids"],
            tokens=max(1, line["input_length"] // shrink),
            output=max(1, round(line["output_length"] / shrink)),
        )
        for line in lines
    ]


def one_token_words():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    words = [tokenizer.decode([token]) for token in range(1000, 6000)]
    words = [word for word in words if word[0] == " " and word[1:].isalpha() and word.isascii()]
    return [word for word in words if len(tokenizer.encode(word, add_special_tokens=False)) == 1]


def text_of(request, words, seed):
    blocks = [Random(f"{seed}/{block}").choices(words, k=BLOCK) for block in request.blocks]
    return "".join([word for block in blocks for word in block][: request.tokens])


async def play(server, choose, requests, texts):
    """Each request's seconds to the first token, and the hit rate."""

    async def one(request, text):
        await asyncio.sleep(request.at_s)
        async with choose(text) as model:
            started, ttft_s = time.perf_counter(), None
            chunks = await client.completions.create(
                model=model,
                prompt=text,
                max_tokens=request.output,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"ignore_eos": True},
            )
            async for chunk in chunks:
                if ttft_s is None and chunk.choices:
                    ttft_s = time.perf_counter() - started
                usage = chunk.usage
        details = usage.prompt_tokens_details
        return ttft_s, details.cached_tokens if details else 0, usage.prompt_tokens

    async with server.async_client() as client:
        ttfts_s, cached, prompts = zip(
            *await asyncio.gather(*map(one, requests, texts)), strict=True
        )
    return ttfts_s, sum(cached) / sum(prompts)


@contextmanager
def our_arms(names, cache_tokens, ray_settings):
    """For each arm, a server and a context that holds the model to ask while a request runs."""
    pair, *singles = settings(cache_tokens)["models"]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        models = []
        for name in names:
            for model in singles if name.startswith("ray") else [pair]:
                served_name = f"{name}-{model['served_model_name']}"
                disk = {"kv_disk": {"path": f"{folder}/{served_name}"}} if "disk" in name else {}
                models.append(model | {"served_model_name": served_name} | disk)
        server = stack.enter_context(Server({"models": models, "log_requests": False}))
        if any(name.startswith("ray") for name in names):
            handle = stack.enter_context(ray_stand_ins(**ray_settings))

        def chooser(name):
            @asynccontextmanager
            async def by_ray(text):
                response = handle.remote(SimpleNamespace(prompt=text))
                try:
                    yield f"{name}-{await anext(response)}"
                finally:
                    response.cancel()

            return by_ray if name.startswith("ray") else lambda _: nullcontext(f"{name}-pair")

        yield {name: (server, chooser(name)) for name in names}


@contextmanager
def vllm_arm(options, cache_tokens, longest):
    flags = ["--max-model-len", str(longest), "--enable-prompt-tokens-details"]
    flags += ["--block-size", str(VLLM_BLOCK)]
    flags += ["--num-gpu-blocks-override", str(cache_tokens // VLLM_BLOCK + 1)]  # one is never used
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def start_worker(core):
            pinned = [*options.vllm_env, f"VLLM_CPU_OMP_THREADS_BIND={core}"]
            worker = SimpleNamespace(**vars(options) | {"model": MODEL, "vllm_env": pinned})
            return stack.enter_context(vllm_server(worker, *flags)).url

        with ThreadPoolExecutor(2) as pool:
            urls = list(pool.map(start_worker, sorted(os.sched_getaffinity(0))[:2]))
        router = Endpoint(free_port())
        command = [options.router_python, "-m", "vllm_router.launch_router"]
        command += ["--policy", "cache_aware", "--log-level", "warning"]
        command += ["--worker-startup-check-interval", "1"]
        command += ["--host", "127.0.0.1", "--port", str(router.port), "--worker-urls", *urls]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        process = Process([*command, *options.router_flag], Path(folder, "log"))
        stack.callback(process.kill)

        def has_started():
            assert process.popen.poll() is None, process.output()
            try:
                return router.http.get("/v1/models").status_code == 200
            except httpx.TransportError:
                return False

        wait_for(has_started)
        yield {"vllm": (router, lambda _: nullcontext(MODEL))}


async def measure(arms, requests, options):
    """A table's row for each arm. The arms take turns."""
    words = one_token_words()
    opening = [SimpleNamespace(at_s=0, blocks=range(16), tokens=256, output=8)] * 4
    for name, arm in arms.items():  # lets each worker compile its kernels and correct its rates
        await play(
            *arm, opening, [text_of(each, words, (name, n)) for n, each in enumerate(opening)]
        )
    figures = {name: [] for name in arms}
    for turn in range(options.rounds):
        for name in reversed(arms) if turn % 2 else arms:
            texts = [text_of(request, words, (name, "round", turn)) for request in requests]
            ttfts_s, hit_rate = await play(*arms[name], requests, texts)
            within = mean(ttft_s <= options.ttft_goal for ttft_s in ttfts_s)
            figures[name].append((1000 * mean(ttfts_s), 100 * within, 100 * hit_rate))
            print(name, *(f"{figure:.1f}" for figure in figures[name][-1]), flush=True)
    return [
        (f"`{name}`", *map(Figure, zip(*rounds, strict=True))) for name, rounds in figures.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="in Mooncake's format, with conversations' ids")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS[:2])
    parser.add_argument("--conversations", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=50, help="for each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ttft-goal", type=float, default=1)
    parser.add_argument("--router-flag", action="append", default=[], help="for vllm-router")
    parser.add_argument("--router-python", help="the interpreter of vllm-router's environment")
    parser.add_argument("--ray-settings", type=json.loads, default={}, help="for Ray's, as JSON")
    add_vllm_arguments(parser)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    requests = scaled_down(options.trace, options.conversations, options.seconds)
    kv_tokens = BLOCK * len({block for request in requests for block in request.blocks})
    cache_tokens = kv_tokens // KV_PER_CACHE // 2 // VLLM_BLOCK * VLLM_BLOCK
    longest = max(request.tokens + request.output for request in requests) + 1
    print(f"{len(requests)} requests hold {kv_tokens:,} tokens, and each cache {cache_tokens:,}.")
    assert longest <= cache_tokens, "the longest request fits no cache; take more conversations"
    rows = []
    if "vllm" in options.arms:
        with vllm_arm(options, cache_tokens, longest) as arms:
            rows += asyncio.run(measure(arms, requests, options))
    if ours := [name for name in options.arms if name != "vllm"]:
        with our_arms(ours, cache_tokens, options.ray_settings) as arms:
            rows += asyncio.run(measure(arms, requests, options))
    print_table(("Router", "Mean TTFT, ms", "Within goal, %", "Hit rate, %"), rows)


if __name__ == "__main__":
    main()
