"""A real dispatcher and real hosts on loopback, over engines that the test steps by hand."""

import asyncio
import zlib
from concurrent.futures import Future
from random import Random

from prometheus_client import CollectorRegistry

from prefixserve.configs.settings import FailoverSettings, ModelSettings
from prefixserve.router.dispatch.generators import GeneratorDispatcher
from prefixserve.router.dispatch.telemetry.generation_metrics import (
    GenerationInstruments,
    GenerationMetrics,
)
from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.policies import POLICIES
from prefixserve.workers.common.protocol.events import CacheEvents, Load, Rates, Stats
from prefixserve.workers.common.protocol.hashing import CacheIdentity
from prefixserve.workers.common.protocol.outputs import Delta, Output, Prefill
from prefixserve.workers.common.protocol.requests import Request, Sampling, Stops
from prefixserve.workers.common.protocol.worker_info import Capacity, WorkerInfo
from prefixserve.workers.common.transport import link
from prefixserve.workers.serving.links.generator_server import GeneratorServer

WORKER_INFO = WorkerInfo(
    CacheIdentity("fake", "float32", 16), Capacity(4096, 256, 512, 4096, 16), 1000, "fake"
)


def request(name="r", prompt=(1, 2, 3), max_tokens=5, n=1, **fields):
    return Request(name, list(prompt), Stops(max_tokens), Sampling((1.0,) * n), **fields)


def answer(request, index=0, quirk=0):
    """The tokens of an uninterrupted run."""
    tokens = list(request.prompt)
    for _ in range(request.stops.max_tokens):
        tokens.append(zlib.crc32(repr((tokens, index, quirk)).encode()) % 1000)
    return tokens[len(request.prompt) :]


def text_of(tokens):
    return "".join(f"<{token}>" for token in tokens)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


class FakeLoop:
    """Stands in for `EngineLoop`. A step gives each answer of each request one token."""

    moves_pages = False

    def __init__(self, deliver):
        self.deliver = deliver
        self.jobs = {}
        self.stats = Stats()
        self.alive = True
        self.crash = None
        self.quirk = 0
        self.held, self.fresh = set(), set()

    def start(self):
        pass

    stop = start

    def limit_steps(self, stall_timeout_s):
        pass

    def healthy(self, stall_s):
        return self.alive

    def prepare(self, request):
        WORKER_INFO.capacity.check(request)
        return request

    def submit(self, request):
        self.jobs[request.id] = request, 0

    def cancel(self, request_id):
        self.jobs.pop(request_id, None)

    def execute(self, command):
        (future := Future()).set_result(command.run(None))
        return future

    def drain(self):
        events, self.fresh = CacheEvents(tuple(self.fresh)), set()
        self.held.update(events.stored)
        count = len(self.jobs)
        return events, Load(count, 0, 0, 0, count, 0, count, 4096, Rates(5e-3, 5e-4, 1e-8, 1e-7))

    def snapshot(self):
        return CacheEvents(tuple(self.held)), {}

    def step(self, times=1):
        for _ in range(times):
            self.deliver([self._advance(*job) for job in list(self.jobs.values())])

    def _advance(self, request, steps):
        at = steps + (len(request.resume[0].token_ids) if request.resume else 0)
        last = at + 1 == request.stops.max_tokens
        output = Output(request.id, finished=last)
        if steps == 0:
            hashes = set(WORKER_INFO.identity.prompt_hashes(request))
            output.prefill = Prefill(16 * len(hashes & self.held), 0.0)
            self.fresh |= hashes - self.held
        for index in range(request.n):
            tokens = [answer(request, index, self.quirk)[at]]
            reason = "length" if last else None
            output.deltas.append(Delta(index, tokens, text_of(tokens), None, reason))
        self.jobs[request.id] = request, steps + 1
        if last:
            del self.jobs[request.id]
        return output


class FakeFleet:
    def __init__(self, workers=2, failover=None, **model):
        self.model = ModelSettings(model="fake", workers=workers, **model)
        self.failover = FailoverSettings(**failover or {})
        self.registry = CollectorRegistry()
        self.instruments = GenerationInstruments(self.registry)
        self.servers, self.engines, self.addresses, self.routers = {}, {}, {}, []

    async def __aenter__(self):
        for _ in range(self.model.workers):
            await self.add_worker()
        self.router = await self.add_router()
        return self

    async def __aexit__(self, *_):
        for router in self.routers:
            router.fleet.stop()
        await asyncio.gather(*(host.stop(0) for host in self.servers.values()))

    async def add_worker(self):
        name = f"w{len(self.servers)}"

        def make_loop(deliver):
            return self.engines.setdefault(name, FakeLoop(deliver))

        self.servers[name] = GeneratorServer(
            name, WORKER_INFO, make_loop, self.model.max_requests, 30
        )
        self.addresses[name] = await self.servers[name].start("127.0.0.1", "node")
        await until(lambda: all(name in router.fleet.workers for router in self.routers))
        return name

    async def add_router(self, restarted=False):
        async def discover():
            return [link.make_handshake(address) for address in self.addresses.values()]

        balancer = Balancer(POLICIES["predicted_time"], 16, Random(0))
        meter = GenerationMetrics(self.instruments, "fake")
        router = GeneratorDispatcher(self.model, self.failover, balancer, discover, meter)
        await router.start(restarted)
        self.routers.append(router)
        return router

    async def kill(self, name, crash=None):
        """With a `crash`, its engine has raised that exception."""
        self.engines[name].crash = crash
        self.engines[name].alive = False
        await until(lambda: all(name not in router.fleet.workers for router in self.routers))

    async def holder(self):
        """The name of the live worker that has a request, once one does."""

        def busy():
            return [name for name, engine in self.engines.items() if engine.alive and engine.jobs]

        await until(busy)
        return busy()[0]

    async def finish(self, stream):
        """Step the live engines until the stream ends, and return its outputs merged."""

        async def read():
            first, *rest = [output async for output in stream]
            for output in rest:
                assert output.prefill is None
                first.extend(output)
            return first

        reading = asyncio.create_task(read())
        async with asyncio.timeout(20):
            while not reading.done():
                for engine in self.engines.values():
                    engine.step(engine.alive)
                await asyncio.sleep(0.002)
        return reading.result()

    def count(self, name, **labels):
        return self.registry.get_sample_value(f"prefixserve_{name}", {"model": "fake"} | labels)

    def is_idle(self):
        reserved = [
            router.balancer.in_flight(name) for router in self.routers for name in self.servers
        ]
        held = [host.requests + len(self.engines[name].jobs) for name, host in self.servers.items()]
        return not any(reserved + held)
