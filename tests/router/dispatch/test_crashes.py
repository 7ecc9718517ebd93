"""A request that crashes workers costs three of them, and no other request."""

import asyncio

import pytest

from prefixserve.router.dispatch.generators import PROBATION_TOKENS
from prefixserve.workers.common.protocol.errors import Unavailable
from prefixserve.workers.serving import quarantine
from support.fake_fleet import FakeFleet, FakeLoop, answer, request, until

pytestmark = pytest.mark.anyio

POISON = [666]


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(quarantine, "POLL_S", 0.001)


async def tokens_of(router, asked):
    stream = await router.generate(asked, None)
    return [token async for output in stream for token in output.deltas[0].token_ids]


async def run_to_the_end(fleet, tasks, crashes):
    """Step the engines, and replace those that crash. Return who was in each crash."""
    batches = []
    async with asyncio.timeout(30):
        while not all(task.done() for task in tasks):
            for name, engine in list(fleet.engines.items()):
                jobs = list(engine.jobs.values()) if engine.alive else []
                if any(job.prompt == POISON and crashes(job, steps) for job, steps in jobs):
                    batches.append([job.prompt for job, _ in jobs])
                    await fleet.kill(name, crash="the poison's")
                    await fleet.add_worker()
                elif jobs:
                    engine.step()
            await asyncio.sleep(0.001)
    return batches


def at_token_20(job, steps):
    return steps + (len(job.resume[0].token_ids) if job.resume else 0) >= 20


@pytest.mark.parametrize(("workers", "routers"), [(1, 1), (1, 2), (3, 2)])
@pytest.mark.parametrize("crashes", [lambda *_: True, lambda _, steps: steps == 2, at_token_20])
async def test_a_crashing_request_takes_three_workers_and_no_request(workers, routers, crashes):
    async with FakeFleet(workers=workers) as fleet:
        for _ in range(routers - 1):
            await fleet.add_router()
        others = [request(f"r{at}", [at], max_tokens=50) for at in range(5)]
        asked = [*others, request("poison", POISON, max_tokens=50)]
        tasks = [
            asyncio.create_task(tokens_of(fleet.routers[at % routers], each))
            for at, each in enumerate(asked)
        ]
        await until(lambda: sum(len(each.jobs) for each in fleet.engines.values()) == len(asked))
        batches = await run_to_the_end(fleet, tasks, crashes)
        with pytest.raises(Unavailable, match="3 workers, the last while it ran alone") as caught:
            await tasks.pop()
        assert (len(batches), batches[-1], caught.value.harmful) == (3, [POISON], True)
        assert [task.result() for task in tasks] == [*map(answer, others)]


@pytest.mark.parametrize(
    "crashes",
    [
        pytest.param([None, None, None], id="three kills"),
        pytest.param(["a", "a", None], id="beside a poison twice, then killed"),
        pytest.param(["a", "a", "b"], id="beside a poison twice, then another crash"),
        pytest.param([None, None, "b"], id="two kills, then a crash"),
    ],
)
async def test_a_request_that_has_reproduced_no_crash_may_be_retried(crashes):
    async with FakeFleet(workers=4) as fleet:
        stream = await fleet.router.generate(request(), None)
        for crash in crashes:
            await fleet.kill(await fleet.holder(), crash)
        with pytest.raises(Unavailable, match="the last while it ran alone") as caught:
            await fleet.finish(stream)
        assert not caught.value.harmful


async def test_a_request_that_gets_on_between_losses_is_no_suspect():
    async with FakeFleet(workers=5) as fleet:
        asked = request(max_tokens=5 * PROBATION_TOKENS)
        stream = await fleet.router.generate(asked, None)
        for _ in range(4):
            name = await fleet.holder()
            fleet.engines[name].step(PROBATION_TOKENS)
            await fleet.kill(name)
        assert (await fleet.finish(stream)).deltas[0].token_ids == answer(asked)


async def test_a_suspect_that_leaves_gives_its_worker_back():
    async with FakeFleet(workers=3) as fleet:
        suspect = await fleet.router.generate(request("suspect"), None)
        for _ in range(2):
            await fleet.kill(await fleet.holder())
        engine = fleet.engines[await fleet.holder()]
        other = asyncio.create_task(fleet.router.generate(request("other"), None))
        await until(lambda: sum(host.requests for host in fleet.servers.values()) == 2)
        assert list(engine.jobs) == ["suspect/3"]
        suspect.close()
        assert (await fleet.finish(await other)).deltas[0].token_ids == answer(request())


async def test_a_suspect_is_not_blamed_for_an_engine_that_died_before_its_turn(monkeypatch):
    def answer_and_die(engine, command):
        engine.alive = False
        monkeypatch.setattr(FakeLoop, "execute", execute)
        return execute(engine, command)

    async with FakeFleet(workers=4) as fleet:
        suspect, execute = await fleet.router.generate(request(), None), FakeLoop.execute
        monkeypatch.setattr(FakeLoop, "execute", answer_and_die)
        for _ in range(2):
            await fleet.kill(await fleet.holder())
        assert (await fleet.finish(suspect)).deltas[0].token_ids == answer(request())
        assert sum(engine.alive for engine in fleet.engines.values()) == 1
