from queue import SimpleQueue
from threading import Event
from time import monotonic
from types import SimpleNamespace
from weakref import ref

import pytest

from prefixserve.workers.common.protocol.errors import Unavailable
from prefixserve.workers.common.protocol.worker_info import Capacity
from prefixserve.workers.engine.loop import EngineLoop
from support.engines import answer, make_engine, make_request, merge
from support.fake_runner import fake_engine

CAPACITY = Capacity(99, 4, 16, 24, 4)


@pytest.fixture(params=[False, True], ids=["synchronous", "asynchronous"])
def engine(request):
    engine = fake_engine(CAPACITY)
    engine.runner.asynchronous = request.param
    return engine


@pytest.fixture
def running(engine):
    delivered = SimpleQueue()
    loop = EngineLoop(engine, delivered.put)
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
    assert loop.snapshot()[0].stored == ()
    events, load, _ = loop.drain()
    assert len(events.stored) == 3 and set(events.stored) == set(loop.snapshot()[0].stored)
    assert load.running == load.blocks_used == 0
    assert loop.healthy(stall_s=60)


def test_a_frozen_or_failed_engine_is_not_healthy(engine, running, monkeypatch):
    loop, _ = running
    entered, thaw = Event(), Event()

    def freeze_then_fail(step):
        entered.set()
        thaw.wait(30)
        raise RuntimeError("the device is gone")

    engine.runner.run = freeze_then_fail
    loop.submit(loop.prepare(make_request([1])))
    assert entered.wait(30)
    later_s = monotonic() + 600
    monkeypatch.setattr("prefixserve.workers.engine.loop.monotonic", lambda: later_s)
    assert loop.healthy(stall_s=900) and not loop.healthy(stall_s=300)
    thaw.set()
    assert str(loop.done.exception(timeout=30)) == "the device is gone"
    assert not loop.healthy(stall_s=900)


def test_only_the_same_exception_from_the_same_line_is_the_same_crash():
    def crash_of(deliver):
        loop = EngineLoop(fake_engine(CAPACITY), deliver)
        assert loop.crash is None
        loop.submit(loop.prepare(make_request([1])))
        loop.start()
        loop.done.exception(timeout=30)
        return loop.crash

    def missing(key):
        return lambda outputs: {}[key]

    crashes = [*map(crash_of, [missing("a"), missing("a"), missing("b"), lambda _: {}["a"]])]
    assert crashes[0] == crashes[1] and len(set(crashes)) == 3


def test_outputs_leave_before_the_next_step_is_waited_for(engine):
    """On a CPU, before it is submitted too: there `submit` does the work."""
    order, finished, submit = [], Event(), engine.runner.submit

    def logged_submit(step):
        order.append("submit")
        future = submit(step)
        return SimpleNamespace(result=lambda: order.append("wait") or future.result())

    def deliver(outputs):
        order.extend("token" for _ in outputs)
        if any(output.finished for output in outputs):
            finished.set()

    engine.runner.submit = logged_submit
    loop = EngineLoop(engine, deliver)
    loop.submit(loop.prepare(make_request([1], 3)))
    loop.start()
    assert finished.wait(30)
    loop.stop()
    overlapped = ["submit", "submit", "wait", "submit", *["token", "wait"] * 2, "token"]
    assert order == (overlapped if engine.runner.asynchronous else ["submit", "wait", "token"] * 3)


def test_a_request_cancelled_during_a_step_is_silent_and_its_blocks_are_reported_free(engine):
    request, delivered = make_request([1, 2, 3], 50), SimpleQueue()

    def deliver(outputs):
        if outputs:
            loop.cancel(request.id)
        delivered.put((len(outputs), loop.drain()[1].blocks_used))

    loop = EngineLoop(engine, deliver)
    loop.submit(loop.prepare(request))
    loop.start()
    ahead = [(0, 1), (1, 2)] if engine.runner.asynchronous else [(1, 1)]
    expected = [(0, 1), *ahead, (0, 0)]
    assert [delivered.get(timeout=30) for _ in expected] == expected
    loop.stop()


@pytest.mark.parametrize("dies", [False, True])
def test_stopping_frees_the_weights_and_the_cache(tiny_model, dies):
    engine, delivered = make_engine(tiny_model), SimpleQueue()
    memory = [ref(engine.runner.cache), ref(engine.runner.decoder)]
    loop = EngineLoop(engine, (lambda outputs: 1 / 0) if dies else delivered.put)
    del engine
    loop.start()
    for first in range(20):
        loop.submit(loop.prepare(make_request([first], 500)))
    if dies:
        assert isinstance(loop.done.exception(timeout=30), ZeroDivisionError)
    while not dies and not delivered.get(timeout=30):
        pass
    for _ in range(2):
        loop.stop()
    assert [each() for each in memory] == [None, None]
    assert dies or (loop.done.result(timeout=0) is None and loop.stats.steps > 0)
    with pytest.raises(Unavailable, match="stopped"):
        loop.prepare(make_request([1]))
