"""A real dispatcher on real links, to workers that record commands and say what they are told."""

import asyncio
from dataclasses import asdict, replace
from functools import partial
from random import Random

from prometheus_client import CollectorRegistry

from prefixserve.configs.settings import FailoverSettings, ModelSettings
from prefixserve.router.dispatch.generators import GeneratorDispatcher
from prefixserve.router.dispatch.telemetry.generation_metrics import (
    GenerationInstruments,
    GenerationMetrics,
)
from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.policies import predicted_time
from prefixserve.workers.common.protocol import messages
from prefixserve.workers.common.protocol.events import (
    HOST,
    PEER,
    CacheEvents,
    Load,
    Rates,
    Report,
    Stats,
    TierRate,
)
from prefixserve.workers.common.protocol.hashing import WorkerIdentity
from prefixserve.workers.common.protocol.messages import GeneratorAddress, GeneratorUpdate
from prefixserve.workers.common.protocol.outputs import Output, Prefill
from prefixserve.workers.common.protocol.peers import Peer
from prefixserve.workers.common.transport import link
from prefixserve.workers.serving.links.link_server import LinkServer

from .fake_fleet import WORKER_INFO, until

IDENTITY = WorkerIdentity(WORKER_INFO.identity, "fake", "none", "1", "float32", "float32", "flat")
IDLE = replace(
    Load(0, 0, 0, 0, 0, 0, 0, 4096, Rates(5e-3, 5e-4, 1e-8, 1e-7), step_tokens=512),
    tier_rates={
        HOST: TierRate(1e-4, 1e-6, reads_in_place=True),
        PEER: TierRate(1e-3, 1e-5, reads_from_peers=True),
    },
)


class ScriptedWorker(LinkServer):
    commands = (
        messages.Generate | messages.Cancel | messages.TakeOver | messages.WarmUp | messages.Reset
    )
    healthy = True

    def __init__(self, worker_id):
        super().__init__(worker_id)
        self.load, self.stats, self.identity = IDLE, Stats(), IDENTITY
        self.peer = Peer(worker_id, "127.0.0.1", 1)
        self.received, self.cancelled = [], []

    async def listen(self):
        address = await self.start("127.0.0.1", "node")
        worker_info = replace(WORKER_INFO, worker_identity=self.identity)
        own = {
            "worker_info": worker_info,
            "fingerprint": link.fingerprint(WORKER_INFO.identity),
            "peer": self.peer,
        }
        self.handshake = link.make_handshake(GeneratorAddress(**asdict(address), **own))

    async def next_command(self):
        await until(lambda: self.received)
        return self.received.pop(0)

    def say(self, outputs=(), stored=(), in_host=(), **fields):
        tiers = {HOST: CacheEvents(tuple(in_host))}
        report = Report(self.worker_id, CacheEvents(tuple(stored)), self.load, tiers)
        update = GeneratorUpdate(
            outputs, report=report, stats=self.stats, draining=self._draining, **fields
        )
        for router in self._routers:
            router.send(link.frame(update))

    def finish(self, command, cached_tokens=0, deltas=()):
        output = Output(command.request_id, list(deltas), Prefill(cached_tokens, 0), finished=True)
        self.say(
            [output],
            WORKER_INFO.identity.prompt_hashes(command.request),
            accepted=output.request_id,
        )

    def drain(self):
        self._draining = True
        self.say()

    def die(self):
        self.healthy = False
        self._hang_up()

    def _join(self, router):
        self._routers.add(router)
        self.say()

    def report(self):
        self.say()

    def _admit(self, router, command):
        self._owners[command.request_id] = router
        self.received.append(command)

    def _refuse(self, router, request_id, error):
        raise error

    def _cancel(self, request_id):
        self.cancelled.append(request_id)


class ScriptedFleet:
    """Change the workers before entering it."""

    def __init__(self, workers=2, prefill_workers=0, **failover):
        self.model = ModelSettings(model="fake", workers=workers, prefill_workers=prefill_workers)
        self.failover = FailoverSettings(**failover)
        self.workers = [ScriptedWorker(f"w{at}") for at in range(workers)]
        self.prefillers = [ScriptedWorker(f"p{at}") for at in range(prefill_workers)]
        self.registry = CollectorRegistry()
        self._instruments, self._routers = GenerationInstruments(self.registry), []

    async def __aenter__(self):
        for worker in self.workers + self.prefillers:
            await worker.listen()
        self.router = await self.add_router()
        return self

    async def __aexit__(self, *_):
        for router in self._routers:
            router.stop()
        await asyncio.gather(*(worker.stop(0) for worker in self.workers + self.prefillers))

    async def add_router(self):
        async def discover(workers):
            return [worker.handshake for worker in workers]

        balancer = Balancer(predicted_time, 16, Random(0))
        balancer.set_rank(len(self._routers), len(self._routers) + 1)
        router = GeneratorDispatcher(
            self.model,
            self.failover,
            balancer,
            partial(discover, self.workers),
            GenerationMetrics(self._instruments, "fake"),
            partial(discover, self.prefillers) if self.prefillers else None,
        )
        await router.start()
        self._routers.append(router)
        return router

    def ask(self, request):
        return asyncio.create_task(self.router.generate(request, None))

    def count(self, name):
        return self.registry.get_sample_value(f"prefixserve_{name}", {"model": "fake"})
