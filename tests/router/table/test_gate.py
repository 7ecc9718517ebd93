"""Requests that wait for a model."""

import asyncio

from prefixserve.router.table.gate import RequestGate


def test_a_request_that_leaves_is_not_counted_whether_or_not_it_was_just_let_in():
    async def scenario():
        gate = RequestGate(lambda: None)
        early, late, staying = (asyncio.create_task(gate.enter()) for _ in range(3))
        await asyncio.sleep(0)
        early.cancel()
        gate.admit_waiting()
        late.cancel()
        await asyncio.wait([early, late, staying])
        return staying.result(), gate.running, gate.waiting

    assert asyncio.run(scenario()) == (True, 1, [])


def test_the_requests_for_a_replaced_model_are_sent_back():
    async def scenario():
        gate = RequestGate(lambda: None)
        waiting = asyncio.create_task(gate.enter())
        await asyncio.sleep(0)
        gate.close_for_good()
        return await waiting, await gate.enter(), gate.running

    assert asyncio.run(scenario()) == (False, False, 0)
