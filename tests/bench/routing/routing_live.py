"""Multi-turn chats on two real workers: the default policy, round robin and Ray's own router.

The chats overflow one worker's cache and fit in two. The simulator is calibrated from the workers
during each run, which also gives the load that the run really had.

One server has a model on two workers, for the default policy, and the same model twice more on one
worker each, for the others. Ray's router picks between two stand-in replicas, each of which stays
busy for as long as the real request. The time that it takes to pick is not counted.
"""

import argparse
import asyncio
import logging
import os
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from itertools import count, cycle
from pathlib import Path
from random import Random
from statistics import mean
from types import SimpleNamespace

from transformers import AutoConfig, AutoTokenizer

from prefixserve.deploy.cli.startup.isolation import LEAN_RAY, isolated_environment
from prefixserve.deploy.simulator.bounds import capacity_speed
from prefixserve.deploy.simulator.profile import calibrate
from prefixserve.deploy.simulator.replay import Scenario
from prefixserve.deploy.simulator.results import Goal, measure
from prefixserve.deploy.simulator.trace import Record, Trace

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.common.measure import Figure, print_table, save_json, spec_bench
from support.cluster import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK, OUTPUT_TOKENS = 16, 16
CACHE_SHARE = 0.65  # of all the chats' tokens, in one worker's cache
LOAD = 0.6  # of round robin's capacity
CALIBRATION_S = 4
FIGURES = ("ttft_mean_s", "hit_rate", "load", "simulated_ttft_mean_s")
POLICIES = ("predicted_time", "ray", "round_robin")
RAY_ROUTER = (
    "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router"
    ":PrefixCacheAffinityRouter"
)


def make_turns(path, chats, turns, rng):
    """Each chat opens with an article. Its replies are scripted, so all arms get equal prompts."""
    questions, tokenizer = spec_bench(path), AutoTokenizer.from_pretrained(MODEL)
    articles = [q["turns"][0] for q in questions if q["category"] in ("summarization", "rag")]
    remarks = [q["turns"][0] for q in questions if q["category"] == "qa"]
    made = []
    for chat, article in enumerate(rng.sample(articles, chats)):
        messages, at_s = [{"role": "user", "content": article}], rng.uniform(0, 2)
        for _ in range(turns):
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            ids = tokenizer.encode(text, add_special_tokens=False)
            made.append(SimpleNamespace(chat=chat, at_s=at_s, messages=messages, ids=ids))
            reply, remark = rng.sample(remarks, 2)
            messages = [*messages, {"role": "assistant", "content": reply}]
            messages.append({"role": "user", "content": remark})
            at_s += rng.uniform(0.5, 1.5)
    return sorted(made, key=lambda turn: turn.at_s)


def as_trace(turns):
    def record(turn):
        blocks = [str(turn.ids[at : at + BLOCK]) for at in range(0, len(turn.ids), BLOCK)]
        lengths = {"input_length": len(turn.ids), "output_length": OUTPUT_TOKENS}
        return Record(timestamp=1000 * turn.at_s, hash_ids=blocks, **lengths)

    return Trace.of(map(record, turns), BLOCK)


def settings(cache_tokens):
    config = AutoConfig.from_pretrained(MODEL)
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    model = {"model": MODEL, "threads": 1, "cpus_per_worker": 0}
    model["kv_cache_gb"] = cache_tokens * token_bytes / 2**30
    sizes = {"pair": 2, "0": 1, "1": 1}
    models = [model | {"served_model_name": name, "workers": n} for name, n in sizes.items()]
    return {"models": models, "log_requests": False}


@contextmanager
def ray_stand_ins(**router_settings):
    """A handle to two replicas behind Ray's router, on a Ray instance of their own."""
    with tempfile.TemporaryDirectory(prefix="ps-") as home:
        os.environ.update(LEAN_RAY | isolated_environment(Path(home)))
        import ray
        from ray import serve

        @serve.deployment(
            num_replicas=2,
            max_ongoing_requests=1000,
            ray_actor_options={"num_cpus": 0},
            request_router_config={
                "request_router_class": RAY_ROUTER,
                "request_router_kwargs": router_settings,
            },
        )
        class StandIn:
            async def __call__(self, request):
                yield str(serve.get_replica_context().rank.rank)
                await asyncio.Event().wait()

        ray.init(address="local", include_dashboard=False, log_to_driver=False, _temp_dir=home)
        try:
            serve.start(proxy_location="Disabled")
            yield serve.run(StandIn.bind(), route_prefix=None).options(stream=True)
        finally:
            serve.shutdown()
            ray.shutdown()


def choosers(handle):
    """Each holds the name of the model to ask, for as long as a request runs."""
    names = cycle("01")

    @asynccontextmanager
    async def default(turn, salt):
        yield "pair"

    @asynccontextmanager
    async def round_robin(turn, salt):
        yield next(names)

    @asynccontextmanager
    async def ray_router(turn, salt):
        # Like the salt in the caches, a first character of its own hides the earlier rounds.
        response = handle.remote(SimpleNamespace(messages=[chr(65 + int(salt)), *turn.messages]))
        try:
            yield await anext(response)
        finally:
            response.cancel()

    return {"predicted_time": default, "round_robin": round_robin, "ray": ray_router}


async def ask(client, model, turn, salt):
    """Seconds to the first token, and cached tokens."""
    started, ttft_s = time.perf_counter(), None
    chunks = await client.chat.completions.create(
        model=model,
        messages=turn.messages,
        max_tokens=OUTPUT_TOKENS,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True, "cache_salt": salt, "return_token_ids": True},
    )
    async for chunk in chunks:
        if ttft_s is None and chunk.choices and getattr(chunk.choices[0], "token_ids", None):
            ttft_s = time.perf_counter() - started
    assert chunk.usage.prompt_tokens == len(turn.ids)
    return ttft_s, chunk.usage.prompt_tokens_details.cached_tokens


async def play(server, choose, turns, speed, salt):
    """Mean seconds to the first token, and the hit rate."""

    async def one(turn):
        await asyncio.sleep((turn.at_s - turns[0].at_s) / speed)
        async with choose(turn, salt) as model:
            return await ask(client, model, turn, salt)

    async with server.async_client() as client:
        ttfts_s, cached = zip(*await asyncio.gather(*map(one, turns)), strict=True)
    return mean(ttfts_s), sum(cached) / sum(len(turn.ids) for turn in turns)


async def profile_during(run, url, models):
    """The mean of what the workers measure of themselves until `run` is done."""
    profiles = []
    for model in cycle(models):
        await asyncio.wait([run], timeout=CALIBRATION_S)
        profiles.append(await asyncio.to_thread(calibrate, url, model))
        if run.done():
            break
    terms = ("step_s", "token_s", "pair_s", "context_s")
    return profiles[0].model_copy(update={t: mean(getattr(p, t) for p in profiles) for t in terms})


async def compare(server, handle, turns, options):
    """Each round's speed follows the rates measured in the last, so that the load stays even."""
    arms, salts, trace = choosers(handle), map(str, count()), as_trace(turns)
    # Four workers that start at once misjudge their speed; traffic corrects that.
    for name in ("ray", "predicted_time"):
        await play(server, arms[name], turns[:8], 1, next(salts))
    profile, runs = calibrate(server.url, "pair"), {name: [] for name in options.policies}
    for turn in range(options.rounds):
        speed = LOAD * capacity_speed(trace, profile, 2)
        for name in reversed(runs) if turn % 2 else runs:
            run = asyncio.create_task(play(server, arms[name], turns, speed, next(salts)))
            models = ["pair"] if name == "predicted_time" else ["0", "1"]
            profile = await profile_during(run, server.url, models)
            policy = "after_ray" if name == "ray" else name
            simulated = measure(trace, Scenario(profile, 2, policy, speed), Goal())
            figures = (*run.result(), simulated.load, simulated.ttft_mean_s)
            runs[name].append(dict(zip(FIGURES, figures, strict=True)))
            print(name, *(f"{figure:.3f}" for figure in figures), flush=True)
        save_json(options.json, runs)
    rows = [
        (name, *(f"{Figure(tuple(run[key] for run in rounds)):.3f}" for key in FIGURES))
        for name, rounds in runs.items()
    ]
    print_table(("Policy", *FIGURES), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec_bench", help="Spec-Bench's question.jsonl")
    parser.add_argument("--chats", type=int, default=12)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=POLICIES)
    parser.add_argument("--json")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    turns = make_turns(options.spec_bench, options.chats, options.turns, Random(0))
    tokens = sum({turn.chat: len(turn.ids) + OUTPUT_TOKENS for turn in turns}.values())
    with Server(settings(CACHE_SHARE * tokens)) as server, ray_stand_ins() as handle:
        cache_tokens = server.wait_for_workers("pair", 2)[0]["blocks_total"] * BLOCK
        print(f"The chats hold {tokens:,} tokens, and a worker's cache {cache_tokens:,}.")
        assert cache_tokens < tokens < 2 * cache_tokens
        asyncio.run(compare(server, handle, turns, options))


if __name__ == "__main__":
    main()
