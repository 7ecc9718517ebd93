import asyncio
import threading

import pytest

from prefixserve.workers.common.executors import TenantExecutor, raise_if_cancelled
from prefixserve.workers.common.llguidance_stack import on_deep_stack

pytestmark = pytest.mark.anyio


async def test_a_tenant_at_its_limit_holds_up_no_other_and_its_cancelled_jobs_never_run():
    executor, gate, ran = TenantExecutor(1), threading.Event(), []
    first = asyncio.create_task(executor.run("loud", gate.wait, 20))
    cancelled, kept = (asyncio.create_task(executor.run("loud", ran.append, n)) for n in (1, 2))
    assert await executor.run("quiet", sum, (1, 2)) == 3
    cancelled.cancel()
    gate.set()
    await asyncio.gather(first, kept)
    assert ran == [2]


async def test_a_cancelled_job_counts_against_the_limit_until_it_notices():
    executor, begun, gate, ran = TenantExecutor(1), threading.Event(), threading.Event(), []

    def job():
        begun.set()
        gate.wait(20)
        ran.append("first part")
        on_deep_stack(raise_if_cancelled)
        ran.append("second part")

    left = asyncio.create_task(executor.run("a", job))
    await asyncio.to_thread(begun.wait, 20)
    left.cancel()
    following = asyncio.create_task(executor.run("a", ran.append, "next"))
    await executor.run("b", int)
    gate.set()
    await following
    assert ran == ["first part", "next"]
