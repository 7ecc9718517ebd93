"""Every kind of cache, through every tier, gives the bits that computing gives."""

import asyncio
from dataclasses import replace
from random import Random

import pytest

from prefixserve.workers.common.protocol.peers import Fetch
from support.checkpoints import HYBRID, save_tiny_model
from support.configs import DEEPSEEK, SMALL_GEMMA4
from support.engines import make_request, run
from support.tiered import Worker, evict_all, tiered_engine

KINDS = {
    "full": ({}, {}),
    "windowed and shared": (SMALL_GEMMA4, {}),
    "latent": (DEEPSEEK | {"num_hidden_layers": 1}, {}),
    "recurrent": (HYBRID, {}),
    "only recurrent": (HYBRID | {"layer_types": ["linear_attention"], "num_hidden_layers": 1}, {}),
    "8-bit": ({}, {"kv_cache_dtype": "int8"}),
}


def wipe(engine):
    engine.runner.cache.zero_()
    if engine.runner.states:
        engine.runner.states.slots.zero_()


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_prefix_gives_the_same_bits(kind, tmp_path):
    config, settings = KINDS[kind]
    model = save_tiny_model(tmp_path / "model", **config)
    settings = settings | {"kv_cache_gb": 0.004, "max_context_tokens": 128}
    disk = {"kv_disk": {"path": str(tmp_path / "kv")}}
    request = make_request(Random(0).choices(range(3, 200), k=100), 6, 1.0, n=2, logprobs=5)

    async def check(worker, tier, expected, **fields):
        output = await worker.run(replace(request, **fields))
        assert (output.prefill.cached_tokens, output.deltas) == (96, expected)
        assert output.prefill.load_s > 0 and worker.tiers.stats[tier].loads == 1
        await worker.settle()

    async def main():
        async with Worker(tiered_engine(model, kv_host_gb=0.004, **settings | disk)) as first:
            expected = (await first.run(request)).deltas
            await first.call(evict_all)
            wipe(first.engine)
            async with Worker(tiered_engine(model, **settings)) as second:
                await check(second, "peer", expected, fetch=Fetch(first.peer, 6))
            await check(first, "host", expected)
        async with Worker(tiered_engine(model, **settings | disk)) as restarted:
            await check(restarted, "disk", expected)

    asyncio.run(main())


def test_a_preempted_request_swaps_and_computes_no_full_block_again(tiny_model):
    requests = [make_request([token] * 40, 80, 1.0, logprobs=2) for token in (5, 6, 7)]
    probe = tiered_engine(tiny_model)
    expected = [output.deltas for output in run(probe, *requests)]
    small = 10.5 * probe.tiers.tier_set.copier.page_bytes[0] / 2**30
    engine, fed = tiered_engine(tiny_model, kv_cache_gb=small, kv_host_gb=0.01), []
    submit = engine.runner.submit

    def counting(step):
        fed.append(len(step.decodes) + sum(len(chunk.tokens) for chunk in step.chunks))
        return submit(step)

    engine.runner.submit = counting
    assert [output.deltas for output in run(engine, *requests)] == expected
    assert engine.stats.preemptions and engine.stats.tiers["host"].hit_tokens >= 48
    assert sum(fed) <= 3 * 119 + 16 * engine.stats.preemptions
