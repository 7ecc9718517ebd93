"""Any failure is a miss, and a miss changes no answer."""

import asyncio
import shutil
import time
from dataclasses import replace
from random import Random
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefixserve import LLM, SamplingParams
from prefixserve.workers.cache.tiers import loader
from prefixserve.workers.common.protocol.peers import Fetch
from prefixserve.workers.common.protocol.requests import Adapter, Tenant
from support.engines import make_request, run
from support.fake_fleet import until
from support.tier_faults import FAULTS, inject, stalling
from support.tiered import Worker, disk_tier, tiered_engine

PROMPT = list(range(3, 68))


@pytest.fixture
def disk(tmp_path):
    return {"kv_disk": {"path": str(tmp_path / "kv")}}


def reused(model, request, **settings):
    """By a worker that starts, answers and stops."""
    engine = tiered_engine(model, **settings)
    [output] = run(engine, request)
    engine.tiers.close()
    return output.prefill.cached_tokens


def test_each_fault_costs_only_the_blocks_from_there_on_and_heals(tiny_model, tmp_path):
    assert len(asyncio.run(inject(tiny_model, tmp_path, FAULTS * 2, Random(0)))) == 10


def test_what_can_change_a_bit_is_in_the_key(tiny_model, tmp_path, disk):
    model, request = str(shutil.copytree(tiny_model, tmp_path / "model")), make_request(PROMPT, 1)
    assert [reused(model, request, **disk) for _ in range(2)] == [0, 64]
    for settings in ({"kv_cache_dtype": "int8"}, {"device": "reference"}, {"block_size": 32}):
        assert reused(model, request, **disk | settings) == 0
    weights = load_file(file := f"{model}/model.safetensors")
    save_file({name: torch.clone(each) * 2 for name, each in weights.items()}, file)
    assert reused(model, request, **disk) == 0


def test_no_tier_shares_between_salts_and_a_salt_cannot_pass_for_an_adapter(tiny_model, disk):
    ann, bob = (make_request(PROMPT, 1, salt=name) for name in ("ann", "bob"))

    async def main():
        async with (
            Worker(tiered_engine(tiny_model, **disk)) as first,
            Worker(tiered_engine(tiny_model, **disk)) as second,
        ):
            await first.run(ann)
            await until(lambda: len(disk_tier(second.engine).block_map[0]) == 4)
            stranger = await second.run(replace(bob, fetch=Fetch(first.peer, 4)))
            owner = await second.run(ann)
            assert (stranger.prefill.cached_tokens, owner.prefill.cached_tokens) == (0, 64)
            adapted = replace(ann, salt="", adapter=Adapter("ann", b"ann", ""))
            assert not set(first.files(ann)) & set(first.files(adapted))

    asyncio.run(main())


def test_a_waiting_load_holds_up_nobody_and_a_cancelled_one_frees_all(tiny_model, disk):
    stuck = make_request(PROMPT, 1)
    reused(tiny_model, stuck, **disk)

    async def main():
        async with Worker(tiered_engine(tiny_model, **disk)) as worker:
            with stalling("preadv"):
                worker.loop.submit(worker.loop.prepare(stuck))
                await worker.run(make_request([9] * 20, 3))
                load = worker.loop.drain()[1]
                assert (load.waiting, load.prefill_tokens) == (1, 1) and load.loading_s > 0
                worker.loop.cancel(stuck.id)
                await worker.settle()
                assert worker.tiers.reserved == 0
            assert (await worker.run(stuck)).prefill.cached_tokens == 64

    asyncio.run(main())


def test_a_disk_that_has_stalled_is_left_alone_for_a_while(tiny_model, disk):
    request = make_request(PROMPT, 1)
    reused(tiny_model, request, **disk)
    engine = tiered_engine(tiny_model, **disk)
    with stalling("preadv"), mock.patch.object(loader, "PATIENCE_S", (0.05, 0.05)):
        for _ in range(3):
            run(engine, request)
            engine.tiers.cache.clear()
    engine.tiers.close()
    assert engine.stats.tiers["disk"].failures == 1


def test_a_long_step_before_the_first_read_is_no_stall(tiny_model, disk):
    reused(tiny_model, request := make_request(PROMPT, 1), **disk)
    engine = tiered_engine(tiny_model, **disk)
    engine.add(search := engine.prepare(request))
    assert engine.tiers.must_wait_for_load(search.seq_group, search.seq_group.prompt_hashes, 0)
    [transfer] = engine.tiers.loader.transfers
    transfer._clock = lambda: time.monotonic() + 60
    run(engine)
    engine.tiers.close()
    assert engine.stats.tiers["disk"].hit_tokens == 64


def test_an_llm_shares_the_disk_with_workers(tiny_model, disk):
    with LLM(tiny_model, kv_cache_gb=0.02, threads=1, **disk) as llm:
        llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=1), use_tqdm=False)
    assert reused(tiny_model, make_request(PROMPT, 1), **disk) == 64


def test_a_burst_loads_once_and_nothing_loads_if_computing_is_quicker(tiny_model, disk):
    reused(tiny_model, make_request(PROMPT, 1), **disk)
    engine = tiered_engine(tiny_model, **disk)
    outputs = run(engine, *(make_request(PROMPT, 1) for _ in range(4)))
    assert [output.prefill.cached_tokens for output in outputs] == [64] * 4
    assert engine.stats.tiers["disk"].hit_tokens == 64
    engine.tiers.cache.clear()
    engine.costs._prefills.rates = replace(engine.costs.rates, token_s=1e-9, pair_s=0.0)
    assert run(engine, make_request(PROMPT, 1))[0].prefill.cached_tokens == 0
    engine.tiers.close()


def test_a_reset_of_one_tenant_empties_its_part_of_every_tier(tiny_model, disk):
    ann, bob = (make_request(PROMPT, 1, salt=name, tenant=Tenant(name)) for name in ("ann", "bob"))
    probe = tiered_engine(tiny_model).tiers.tier_set.copier.page_bytes[0]
    sizes = {"kv_cache_gb": 6.5 * probe / 2**30, "kv_host_gb": 0.01}

    async def main():
        async with Worker(tiered_engine(tiny_model, **disk | sizes)) as worker:
            await worker.run(ann), await worker.run(bob), await worker.settle()
            hashes = set(worker.engine.worker_info.identity.prompt_hashes(ann))
            block_map = [groups[0] for groups in worker.tiers.tier_set.block_maps.values()]
            assert [bool(hashes & set(held)) for held in block_map] == [True] * 3
            await worker.reset("ann")
            assert not any(hashes & set(held) for held in block_map)
            assert [(await worker.run(r)).prefill.cached_tokens for r in (bob, ann)] == [64, 0]

    asyncio.run(main())
