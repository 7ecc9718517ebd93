from queue import SimpleQueue
from threading import Event

import pytest

from prefixserve.workers.engine.loop import EngineLoop
from prefixserve.workers.protocol.card import Capacity
from support.engines import answer, make_request, merge
from support.fake_runner import fake_engine

CAPACITY = Capacity(99, 4, 16, 24, 4)


@pytest.fixture
def running():
    delivered = SimpleQueue()
    loop = EngineLoop(fake_engine(CAPACITY), delivered.put)
    loop.start()
    yield loop, delivered
    loop.stop()


def test_the_loop_serves_requests_and_reports_what_it_then_holds(running):
    loop, delivered = running
    request, outputs = make_request([1, 2, 3], 10), {}
    loop.submit(loop.prepare(request))
    while not (outputs and outputs[request.id].finished):
        merge(outputs, delivered.get(timeout=30))
    assert outputs[request.id].deltas == [answer(fake_engine(CAPACITY), [1, 2, 3], 10)]
    assert loop.snapshot().stored == ()
    events, load = loop.drain()
    assert len(events.stored) == 3 and set(events.stored) == set(loop.snapshot().stored)
    assert load.running == load.blocks_used == 0
    assert loop.healthy(stall_s=60)


def test_a_frozen_or_failed_engine_is_not_healthy(running):
    loop, _ = running
    entered, thaw = Event(), Event()

    def freeze_then_fail(step):
        entered.set()
        thaw.wait(30)
        raise RuntimeError("the device is gone")

    loop._engine.runner.run = freeze_then_fail
    loop.submit(loop.prepare(make_request([1])))
    assert entered.wait(30)
    assert loop.healthy(stall_s=60) and not loop.healthy(stall_s=0)
    thaw.set()
    loop.stop()
    assert not loop.healthy(stall_s=60)
