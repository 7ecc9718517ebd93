"""The routers and workers of one model, and what Ray Serve does for them."""

import asyncio
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from random import Random

from prometheus_client import CollectorRegistry

from prefixserve.configs.settings import ModelSettings
from prefixserve.router.dispatch.telemetry.generation_metrics import (
    GenerationInstruments,
    GenerationMetrics,
)
from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.policies import POLICIES
from prefixserve.workers.common.protocol.hashing import WorkerIdentity
from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.common.transport import link
from prefixserve.workers.engine.drafting.lookup import LookupDrafter, OutputHistory
from prefixserve.workers.serving.links.generator_server import GeneratorServer

from ..fake_runner import FixedCosts, fake_engine
from ..fake_tiers import FakeCopier, FakeStore, make_fake_tiers
from ..oracle import Model
from .losses import WatchedDispatcher
from .network import Machine, Network
from .stepping import STEP_S, TOKEN_S, SteppedLoop
from .world import Process

ROUTERS = 2
LONGEST_PROMPT, LONGEST_ANSWER, WIDEST = 30, 16, 3
HEALTH_PERIOD_S, HEALTH_FAILURES = 1.0, 3
STOP_MARGIN_S = 5.0

_costs = cache(partial(FixedCosts, STEP_S, TOKEN_S))


@dataclass(frozen=True)
class Design:
    """The model, sizes and settings that a seed chooses before anything runs."""

    model: Model
    capacity: Capacity
    settings: ModelSettings
    policy: str
    overlaps: bool
    host_pages: int
    disk_pages: int

    @classmethod
    def sample(cls, rng):
        model = Model(rng.choice([(None,), (None,), (None, 5)]), rng.random() < 0.25)
        sequences, step_tokens = rng.choice([4, 12, 12]), rng.choice([12, 32])
        capacity = Capacity(99, sequences, step_tokens, 0, rng.choice([2, 4]), model.windows)
        blocks = capacity.blocks_needed(LONGEST_PROMPT, LONGEST_ANSWER, WIDEST)
        capacity = replace(capacity, blocks=blocks + rng.choice([0, 8, 40]))
        if model.recurrent:
            states = capacity.sequences + rng.choice([0, 20])
            capacity = replace(capacity, states=states, log_rows=rng.choice([0, 20]))
        settings = ModelSettings(
            model="fake",
            workers=rng.choice([2, 3, 4]),
            prefill_workers=rng.choice([0, 0, 1]),
            max_running_sequences=sequences,
            max_waiting_requests=rng.choice([2, 99]),
        )
        policy = rng.choice(["predicted_time", rng.choice(sorted(POLICIES))])
        tiers = rng.choice([0, 8, 60]), rng.choice([0, 20, 200])
        return cls(model, capacity, settings, policy, rng.random() < 0.5, *tiers)


class Worker:
    """A real link server and engine on a fake model. Its successor inherits its `slot`'s disk."""

    def __init__(self, fleet, slot, name):
        design, world = fleet.design, fleet.world
        self.slot = slot
        self.name = name
        self.process = Machine(fleet.network, name)
        self.prefills_only = slot >= design.settings.workers
        self.handshake = None
        self.retired = False
        self.failed_checks = 0
        self.ailing_until = 0.0  # so that a slow fault can run its course
        drafters = [LookupDrafter(OutputHistory(1 << 12))]
        self.engine = engine = fake_engine(design.capacity, drafters, _costs(), max_adapters=1)
        engine.runner.asynchronous = design.overlaps
        identity = WorkerIdentity(engine.worker_info.identity, *["fake"] * 6)
        engine.worker_info = replace(engine.worker_info, worker_identity=identity)
        engine.scheduler.tiers = make_fake_tiers(
            engine.scheduler.cache,
            FakeCopier(engine.runner, world.rng, fleet.page_contents),
            lambda: engine.costs.rates,
            design.host_pages,
            fleet.open_disk(slot),
            world.time,
        )
        make_loop = partial(SteppedLoop, self.process, engine)
        limits = design.settings.max_requests, fleet.failover.stall_timeout_s
        self.server = GeneratorServer(name, engine.worker_info, make_loop, *limits)
        self.loop = self.server._loop
        self.process.create_task(self._start())

    async def _start(self):
        self.handshake = link.make_handshake(await self.server.start(self.name, self.name))


class Router:
    """A real dispatcher and balancer, without HTTP or a front end."""

    def __init__(self, fleet, rank, name, restarted):
        design, settings = fleet.design, fleet.design.settings
        self.rank = rank
        self.name = name
        self.process = Machine(fleet.network, name)
        self.registry = CollectorRegistry()
        self.clients = []
        self.listens = False
        rng = Random(fleet.world.rng.random())
        balancer = Balancer(POLICIES[design.policy], design.capacity.block_size, rng)
        balancer.set_rank(rank, ROUTERS)
        self.dispatcher = WatchedDispatcher(
            settings,
            fleet.failover,
            balancer,
            partial(fleet.discover, False),
            GenerationMetrics(GenerationInstruments(self.registry), settings.name),
            partial(fleet.discover, True) if settings.prefill_workers else None,
        )
        self.process.create_task(self._start(restarted))

    async def _start(self, restarted):
        await self.dispatcher.start(restarted)
        self.listens = True


class Fleet:
    """Stands in for Ray Serve: it lists the workers, checks their health and replaces them."""

    def __init__(self, world, design, failover):
        self.world = world
        self.design = design
        self.failover = failover
        self.network = Network(world)
        self.process = Process(world, "serve")
        self.workers, self.routers = [], []  # that are alive
        self.page_contents = []
        self.disks = {}  # by slot
        self._numbers = count()
        self.size = design.settings.workers + design.settings.prefill_workers
        for slot in range(self.size):
            self._start_worker(slot)
        for rank in range(ROUTERS):
            self._start_router(rank, restarted=False)
        self.process.create_task(self._check_health())

    @property
    def serving(self):
        return [each for each in self.workers if each.handshake and not each.retired]

    @property
    def is_whole(self):
        """Whether everything runs, and every router has a link to every worker."""
        names = {each.name for each in self.workers}
        views = [{each.id for each in router.dispatcher.connections()} for router in self.routers]
        listening = all(router.listens for router in self.routers)
        return listening and len(self.serving) == self.size and views == [names] * ROUTERS

    async def discover(self, prefills_only):
        """Return the workers' handshakes after a delay, by which time they may be stale."""
        found = [each for each in self.serving if each.prefills_only == prefills_only]
        await asyncio.sleep(self.world.rng.uniform(0.001, 0.05))
        return [each.handshake for each in found]

    def open_disk(self, slot):
        if not self.design.disk_pages:
            return None
        disk = FakeStore(self.world.rng, self.design.disk_pages)
        if earlier := self.disks.get(slot):
            disk.inherit(earlier)
        self.disks[slot] = disk
        return disk

    def kill(self, worker, vanish=False):
        if not worker.process.dead:
            worker.process.kill(vanish)
            self.workers.remove(worker)
            self._replace(worker)
            self.count_work(worker)

    def drain(self, worker, grace_s):
        async def stop():
            await worker.server.stop(grace_s)
            self.kill(worker)

        self._replace(worker)
        worker.process.create_task(stop())
        self.process.call_later(grace_s + STOP_MARGIN_S, self.kill, worker)

    def kill_router(self, router):
        router.process.kill()
        self.routers.remove(router)
        self.process.call_later(self._start_s(), self._start_router, router.rank, True)

    def count_work(self, worker):
        stats, counts = worker.engine.stats, self.world.counts
        counts.update(preemption=stats.preemptions, eviction=stats.evictions)
        counts["accepted draft"] += stats.accepted_drafts
        for tier, each in stats.tiers.items():
            counts.update({f"{tier} load": each.loads, f"{tier} failure": each.failures})

    def _replace(self, worker):
        if not worker.retired:
            worker.retired = True
            self.process.call_later(self._start_s(), self._start_worker, worker.slot)

    def _start_s(self):
        return self.world.rng.uniform(0.02, 0.4)

    def _start_worker(self, slot):
        self.workers.append(Worker(self, slot, f"worker-{next(self._numbers)}"))

    def _start_router(self, rank, restarted):
        self.routers.append(Router(self, rank, f"router-{next(self._numbers)}", restarted))

    async def _check_health(self):
        while True:
            await asyncio.sleep(HEALTH_PERIOD_S)
            for worker in [each for each in self.serving if not each.process.stopped]:
                worker.failed_checks = 0 if worker.server.healthy else worker.failed_checks + 1
                if worker.failed_checks == HEALTH_FAILURES:
                    self.world.note("unhealthy worker", worker.name)
                    self.drain(worker, 1.0)
