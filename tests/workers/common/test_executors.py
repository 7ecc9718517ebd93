import asyncio
import threading

import pytest

from prefixserve.workers.common.executors import TenantExecutor, raise_if_cancelled
from prefixserve.workers.common.llguidance_stack import on_deep_stack

pytestmark = pytest.mark.anyio


async def test_a_tenant_with_a_full_lane_holds_up_no_other_and_its_leavers_never_run():
    lanes, gate, ran = TenantExecutor(1), threading.Event(), []
    first = asyncio.create_task(lanes.run("loud", gate.wait, 20))
    leaver, stayer = (asyncio.create_task(lanes.run("loud", ran.append, n)) for n in (1, 2))
    assert await lanes.run("quiet", sum, (1, 2)) == 3
    leaver.cancel()
    gate.set()
    await asyncio.gather(first, stayer)
    assert ran == [2]


async def test_a_job_that_is_left_keeps_its_place_until_its_next_checkpoint():
    lanes, begun, gate, ran = TenantExecutor(1), threading.Event(), threading.Event(), []

    def job():
        begun.set()
        gate.wait(20)
        ran.append("first part")
        on_deep_stack(raise_if_cancelled)
        ran.append("second part")

    left = asyncio.create_task(lanes.run("a", job))
    await asyncio.to_thread(begun.wait, 20)
    left.cancel()
    following = asyncio.create_task(lanes.run("a", ran.append, "next"))
    await lanes.run("b", int)
    gate.set()
    await following
    assert ran == ["first part", "next"]
