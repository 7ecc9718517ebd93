"""One seed's run: traffic under faults, then a calm period, then the checks for leaks."""

import asyncio
import logging
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch
from zlib import crc32

from prefixserve.configs.settings import FailoverSettings
from prefixserve.router.dispatch import dispatcher
from prefixserve.router.routing.ledger import Reservation
from prefixserve.workers.common.protocol.errors import Unavailable
from prefixserve.workers.engine import loop
from prefixserve.workers.serving.links import socket_writer

from . import leaks
from .clients import Traffic
from .faults import Faults
from .fleet import Design, Fleet
from .stepping import PlantedCrash
from .world import World

KILLS = 100
FAULTS_PER_S, BURSTS_PER_S = 6.0, 1.8
POISONED = 0.01
PATIENCE_S = 120.0
UNLIMITED = 10_000
TRACE_LINES = 25


class Violation(AssertionError):
    """A failed check, with the seed and the last events before it."""

    def __init__(self, seed, design, world):
        last = "\n".join(map(show, world.trace[-TRACE_LINES:]))
        super().__init__(f"Seed {seed}, at {world.now:.4f} s: {world.failure}\n{design}\n{last}")
        self.trace = [*world.trace, (world.now, "violation")]


def simulate(seed, kills=KILLS, often=None, stress=False):
    """Run one seed, and return the world with its counts and its trace. Raises `Violation`.

    `often` names a fault to make as common as kills. Failover has its default settings, unless
    `stress` lifts every limit: then no request may be given up, however often it moves.
    """
    if not stress:
        return play(seed, partial(_storm, kills, often, POISONED), FailoverSettings())
    failover = FailoverSettings(max_moves=UNLIMITED, stall_timeout_s=3, worker_wait_s=PATIENCE_S)
    with patch.object(dispatcher, "MAX_SUSPECTED_LOSSES", UNLIMITED):
        return play(seed, partial(_storm, kills, often, 0), failover)


def play(seed, scenario, failover):
    """Await `scenario(fleet, traffic)` once the fleet is up, and then check everything."""
    world = World(seed)
    design = Design.sample(world.rng)
    with _patched(world):
        fleet = Fleet(world, design, failover)
        world.run(fleet.process.create_task(_main(fleet, scenario)))
    if world.failure:
        raise Violation(seed, design, world)
    return world


def show(event):
    when, kind, *details = event
    return f"{when:9.4f} {kind}: {' '.join(map(str, details))}"


async def _main(fleet, scenario):
    traffic = Traffic(fleet)
    await _until(lambda: fleet.is_whole, "the fleet did not start", fleet)
    await scenario(fleet, traffic)
    clients = traffic.clients
    await _until(lambda: not any(each.is_waiting for each in clients), "a stream hangs", fleet)
    for _ in range(2):  # By the second round, the routers have had every report.
        await _until(lambda: leaks.is_at_rest(fleet), "the fleet does not come to rest", fleet)
        await asyncio.sleep(1.5)
    leaks.check(fleet)
    for worker in fleet.workers:
        fleet.count_work(worker)


async def _storm(kills, often, poisoned_share, fleet, traffic):
    """Send requests and inject faults until there have been `kills` kills.

    The last requests meet no kill, so that the workers that are checked afterwards have had work.
    """
    world, faults = fleet.world, Faults(fleet, often)

    async def send():
        while True:
            await asyncio.sleep(world.rng.expovariate(BURSTS_PER_S))
            for _ in range(world.rng.choice([1, 1, 2, 3, 5])):
                traffic.send(world.rng.random() < poisoned_share)

    sending = asyncio.create_task(send())
    while world.counts["kill"] < kills:
        await asyncio.sleep(world.rng.expovariate(FAULTS_PER_S))
        faults.inject()
    await asyncio.sleep(1)
    sending.cancel()
    await asyncio.sleep(faults.ends_at - world.now)


async def _until(condition, complaint, fleet):
    deadline = fleet.world.now + PATIENCE_S
    while not condition():
        assert fleet.world.now < deadline, f"{complaint}\n{leaks.describe(fleet)}"
        await asyncio.sleep(0.2)


class _Errors(logging.Handler):
    """Fails the run when the product logs an error that no injected fault explains."""

    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        error = record.exc_info and record.exc_info[1]
        if not isinstance(error, PlantedCrash | Unavailable):  # the engine has stopped
            self._world.fail(error or record.getMessage())


@contextmanager
def _patched(world):
    """Give the product the world's clock and sockets, and hashes that fix the order of sets."""
    # Only threads outside the world sleep, such as an earlier test's watcher of key files.
    clock = SimpleNamespace(monotonic=world.time, perf_counter=world.time, sleep=time.sleep)
    clocks = {"time": clock, "monotonic": world.time, "perf_counter": world.time}
    changes = [
        (module, name, virtual)
        for title, module in list(sys.modules.items())
        if title.startswith(("prefixserve.router.", "prefixserve.workers."))
        for name, virtual in clocks.items()
        if vars(module).get(name) is (time if name == "time" else getattr(time, name))
    ]
    sockets = SimpleNamespace(fromfd=lambda socket, *_: socket, SHUT_RDWR=None)
    logger = logging.getLogger("prefixserve")
    changes += [
        (socket_writer, "socket", sockets),
        (socket_writer.SocketWriter, "__hash__", lambda each: each._writer.transport.number),
        (Reservation, "__hash__", lambda each: crc32(each.routing_request.id.encode())),
        (loop, "gc", SimpleNamespace(collect=lambda: None)),
        (logger, "handlers", [_Errors(world)]),
        (logger, "propagate", False),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield
