"""Fetches, hand-overs, split prefills and resets, between real workers."""

import asyncio
from dataclasses import replace
from functools import partial

from prometheus_client import CollectorRegistry

from prefixserve.configs.settings import FailoverSettings, ModelSettings
from prefixserve.router.dispatch.generators import GeneratorDispatcher
from prefixserve.router.dispatch.telemetry.generation_metrics import (
    GenerationInstruments,
    GenerationMetrics,
)
from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.policies import predicted_time
from prefixserve.workers.common.protocol.peers import Fetch
from prefixserve.workers.common.transport import link
from prefixserve.workers.engine.loop import EngineLoop
from prefixserve.workers.serving.links import generator_server
from support.engines import make_request
from support.fake_fleet import until
from support.tiered import WithTiers, Worker, disk_tier, tiered_engine

PROMPT = list(range(3, 68))


def test_only_a_peer_with_both_secrets_and_the_same_identity_is_served(tiny_model):
    request = make_request(PROMPT, 1)

    async def main():
        async with (
            Worker(tiered_engine(tiny_model)) as source,
            Worker(tiered_engine(tiny_model)) as worker,
            Worker(tiered_engine(tiny_model, device="reference")) as unlike,
        ):
            await source.run(request)
            wrong = bytes(32)
            for asker, peer, tokens in [
                (worker, replace(source.peer, client_secret=wrong), 0),
                (worker, replace(source.peer, server_secret=wrong), 0),
                (unlike, source.peer, 0),
                (worker, source.peer, 64),
            ]:
                assert source.tiers.stats["peer"].stored_bytes == 0
                output = await asker.run(replace(request, fetch=Fetch(peer, 4)))
                assert output.prefill.cached_tokens == tokens
                await asker.forget()

    asyncio.run(main())


def test_a_prefill_keeps_its_blocks_until_they_are_fetched(tiny_model):
    request = make_request(PROMPT, 4, 1.0, logprobs=2)
    size = tiered_engine(tiny_model).tiers.tier_set.copier.page_bytes[0] / 2**30

    async def main():
        async with (
            Worker(tiered_engine(tiny_model, kv_cache_gb=6.5 * size)) as prefiller,
            Worker(tiered_engine(tiny_model)) as decoder,
        ):
            expected = (await decoder.run(request)).deltas
            await decoder.forget()
            await prefiller.run(request.for_prefill())
            later = asyncio.create_task(prefiller.run(make_request([9] * 80, 1)))
            await until(lambda: prefiller.engine.scheduler.waiting)
            output = await decoder.run(replace(request, fetch=Fetch(prefiller.peer, 4)))
            assert (output.prefill.cached_tokens, output.deltas) == (64, expected)
            await later
            await prefiller.settle()

    asyncio.run(main())


def test_a_conversation_that_has_moved_is_evicted_first_but_for_what_others_share(tiny_model):
    system = [7] * 32
    stays, moves = (make_request(system + [token] * 33, 1) for token in (5, 6))
    size = tiered_engine(tiny_model).tiers.tier_set.copier.page_bytes[0] / 2**30

    async def main():
        async with (
            Worker(tiered_engine(tiny_model, kv_cache_gb=8.5 * size)) as source,
            Worker(tiered_engine(tiny_model)) as other,
        ):
            await source.run(stays)
            await source.run(moves)
            shared = await source.call(lambda tiers: tiers.tier_set.tiers["peer"]._recent.shared())
            assert [len(prefix.hashes) for prefix in shared] == [2]
            output = await other.run(replace(moves, fetch=Fetch(source.peer, 4)))
            assert output.prefill.cached_tokens == 64
            await source.run(make_request([9] * 60, 1))  # takes the two empty blocks, and two more
            assert (await source.run(stays)).prefill.cached_tokens == 64
            assert (await source.run(moves)).prefill.cached_tokens == 32

    asyncio.run(main())


def test_workers_warm_up_and_hand_over_and_routers_follow_every_tier(tiny_model, tmp_path):
    disk = {"kv_disk": {"path": str(tmp_path)}}
    engines = {"old": tiered_engine(tiny_model), "new": tiered_engine(tiny_model, **disk)}
    servers = {
        name: generator_server.GeneratorServer(
            name, engine.worker_info, partial(EngineLoop, engine), 8, 60
        )
        for name, engine in engines.items()
    }
    handshakes, requests = [], [make_request([token] * 50, 20) for token in (5, 6)]

    async def connect():
        balancer, meter = (
            Balancer(predicted_time, 16),
            GenerationMetrics(GenerationInstruments(CollectorRegistry()), "m"),
        )
        settings = ModelSettings(model="tiny"), FailoverSettings()
        router = GeneratorDispatcher(
            *settings, balancer, lambda: asyncio.sleep(0, handshakes), meter
        )
        await router.fleet.start()
        return router, balancer.index

    async def reused(router, request):
        outputs = [output async for output in await router.generate(request, 20)]
        return outputs[0].prefill.cached_tokens

    async def main():
        handshakes.append(link.make_handshake(await servers["old"].start("127.0.0.1", "node")))
        router, _ = await connect()
        assert [await reused(router, request) for request in requests] == [0, 0]
        handshakes.append(link.make_handshake(await servers["new"].start("127.0.0.1", "node")))
        await until(lambda: "new" in router.fleet.workers)
        await until(lambda: not router.fleet.workers["new"].warming)
        assert engines["new"].stats.tiers["peer"].hit_tokens == 64  # one of the two, to warm up
        await servers["old"].stop(20)
        del handshakes[0]
        assert engines["new"].stats.tiers["peer"].hit_tokens == 2 * 64  # with the answers
        assert [await reused(router, request) for request in requests] == [48, 48]

        await until(lambda: not disk_tier(engines["new"]).unwritten)
        clear_device = WithTiers(lambda tiers: tiers.cache.clear())
        await asyncio.wrap_future(servers["new"]._loop.execute(clear_device))
        late, index = await connect()
        hashes = engines["new"].worker_info.identity.prompt_hashes(requests[0])
        assert index.match(hashes)["new"].offloaded["disk"] == 3
        assert await late.reset_cache(None) == ["new"] and len(index) == 0
        for each in (router, late):
            each.fleet.stop()
        await servers["new"].stop(0)

    asyncio.run(main())
