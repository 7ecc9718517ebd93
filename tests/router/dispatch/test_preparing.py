import asyncio
import threading

import pytest

from prefixserve.workers.common.executors import GRAMMAR_EXECUTOR
from prefixserve.workers.serving.links import link_server
from support.fake_fleet import FakeFleet, request, until

pytestmark = pytest.mark.anyio


async def test_schemas_that_wait_to_be_compiled_are_dropped_with_their_requests():
    async with FakeFleet(workers=1) as fleet:
        gate, begun = threading.Event(), []
        fleet.engines["w0"].prepare = lambda r: (begun.append(r.id), gate.wait(20), r)[-1]
        requests = [request(f"r{at}", grammar="heavy") for at in range(GRAMMAR_EXECUTOR.width + 5)]
        *leavers, stayer = (asyncio.create_task(fleet.router.generate(r, None)) for r in requests)
        await until(lambda: len(begun) == GRAMMAR_EXECUTOR.width)
        await until(lambda: fleet.servers["w0"].requests == len(requests))
        for leaver in leavers:
            leaver.cancel()
        await until(lambda: fleet.servers["w0"].requests == 1)
        gate.set()
        await fleet.finish(await stayer)
        assert len(begun) == GRAMMAR_EXECUTOR.width + 1
        assert fleet.is_idle()


async def test_work_for_an_idle_moment_waits_for_the_requests(monkeypatch):
    monkeypatch.setattr(link_server, "IDLE_S", 0.02)
    async with FakeFleet(workers=1) as fleet:
        stream, seen = await fleet.router.generate(request(), None), []
        fleet.servers["w0"].when_idle(lambda: seen.append(fleet.servers["w0"].requests))
        await asyncio.sleep(0.1)
        await fleet.finish(stream)
        await until(lambda: seen)
        assert seen == [0]
