"""Real workers with tiers, on loopback and without a router, and a link between two that fails."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from unittest import mock

from prefixserve.workers.building import assembly
from prefixserve.workers.engine.loop import EngineCommand, EngineLoop
from prefixserve.workers.serving.commands import ResetCache
from prefixserve.workers.serving.links.peers import Peers
from support.engines import make_engine, merge
from support.fake_fleet import until
from support.fake_runner import FixedCosts


def tiered_engine(model, kernels=None, **settings):
    """Return an engine that takes computing to be slow, and so always loads."""
    with mock.patch.object(assembly, "calibrate", lambda *_: FixedCosts(0.01, 0.1)):
        return make_engine(model, kernels, **{"speculation": {"drafter": "none"}} | settings)


def evict_all(tiers):
    for pool in tiers.cache.pools:
        count = pool.available if pool.size < 1 << 16 else 0  # or blocks hold nothing
        blocks = [pool.allocate() for _ in range(count)]
        tiers.poll()
        for block in blocks:
            pool.release(block)


def reset_cache(engine, tenant):
    """Reset the cache as the loop's thread would, between two steps."""
    loop = EngineLoop(engine, lambda outputs: None)
    cleared = loop.execute(ResetCache(tenant))
    loop._receive()
    cleared.result(0).result(0)


@dataclass(frozen=True)
class WithTiers(EngineCommand):
    """Calls a function with the engine's tiers, between two steps."""

    work: Callable

    def run(self, engine):
        return self.work(engine.tiers)


def disk_tier(engine):
    return engine.tiers.tier_set.tiers["disk"]


class Worker:
    """An engine on its own thread, which serves its pages to peers."""

    def __init__(self, engine):
        self.engine, self.tiers, self._outputs = engine, engine.tiers, {}
        self.loop = EngineLoop(engine, lambda outputs: merge(self._outputs, outputs))
        self.peers = Peers(self.loop, engine.worker_info.worker_identity)

    async def __aenter__(self):
        self.loop.start()
        self.peer = await self.peers.start("peer", "127.0.0.1")
        return self

    async def __aexit__(self, *_):
        self.peers.stop()
        with mock.patch("gc.collect"):  # which takes longer than most tests
            await asyncio.to_thread(self.loop.stop)

    async def call(self, work):
        return await asyncio.wrap_future(self.loop.execute(WithTiers(work)))

    async def run(self, request):
        self.loop.submit(self.loop.prepare(request))
        await until(lambda: request.id in self._outputs and self._outputs[request.id].finished)
        await self.call(lambda _: None)
        output = self._outputs.pop(request.id)
        assert output.error is None
        return output

    async def settle(self):
        """Wait until all is written and nothing is held. A leak shows as a timeout."""
        tier_set = self.tiers.tier_set
        tiers = list(tier_set.tiers.values())
        pools = [pool for pools in tier_set.pools_by_tier for pool in pools]
        await until(lambda: not self.tiers.busy and not any(tier.unwritten for tier in tiers))
        await until(lambda: not any(pool.used for pool in pools))

    async def forget(self):
        """Empty the device's cache, and leave the tiers as they are."""
        await self.settle()
        await self.call(lambda tiers: tiers.cache.clear())

    async def reset(self, tenant=None):
        await asyncio.wrap_future(await asyncio.wrap_future(self.loop.execute(ResetCache(tenant))))
        await self.call(lambda _: None)

    def files(self, request):
        """Return the paths of the prompt's blocks on the disk."""
        folder = disk_tier(self.engine).store._folder
        hashes = self.engine.worker_info.identity.prompt_hashes(request)
        return [folder.files.path(folder._space, (each, 0)) for each in hashes]


class FaultyLink:
    """Stands before a peer. After `at` bytes of an answer it can flip one, die or stall."""

    def __init__(self, peer):
        self.fault, self.at, self._target = None, 0, peer

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.peer = replace(self._target, port=self._server.sockets[0].getsockname()[1])
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _relay(self, questions, asker):
        answers, peer = await asyncio.open_connection(self._target.host, self._target.port)

        async def forward():
            with suppress(OSError):
                while data := await questions.read(1 << 16):
                    peer.write(data)

        forwarding = asyncio.create_task(forward())
        with closing(asker), closing(peer), suppress(EOFError, OSError, asyncio.CancelledError):
            if self.fault:
                left = self.at
                while left and (data := await answers.read(left)):
                    asker.write(data)
                    left -= len(data)
            if self.fault == "kill":
                asker.transport.abort()
            elif self.fault == "stall":
                await forwarding
            else:
                if self.fault == "flip":
                    asker.write(bytes([(await answers.readexactly(1))[0] ^ 4]))
                while data := await answers.read(1 << 20):
                    asker.write(data)
        forwarding.cancel()
