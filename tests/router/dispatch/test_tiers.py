"""What a router asks of workers that have tiers and peers."""

import asyncio
from dataclasses import replace

import pytest

from prefixserve.router.dispatch import resets
from prefixserve.router.dispatch.telemetry.page import MetricsPage
from prefixserve.workers.common.protocol.errors import InvalidRequest, Overloaded, Unavailable
from prefixserve.workers.common.protocol.events import HOST, Stats, TierStats
from prefixserve.workers.common.protocol.messages import TakeOver
from prefixserve.workers.common.protocol.outputs import Output
from prefixserve.workers.common.protocol.peers import Fetch
from support.fake_fleet import WORKER_INFO, request, until
from support.scripted_fleet import IDENTITY, IDLE, ScriptedFleet

pytestmark = pytest.mark.anyio

LONG = request(prompt=range(1000))
HASHES = WORKER_INFO.identity.prompt_hashes(LONG)
SWAMPED = replace(IDLE, running=9, prefill_tokens=90_000, prefill_pairs=10**9)
UNLIKE = replace(IDENTITY, kv_dtype="int8")


async def hold(fleet, worker, **where):
    worker.say(**where)
    await until(lambda: len(fleet.router.balancer.index))


async def test_a_request_goes_where_its_prefix_is_in_host_memory():
    async with ScriptedFleet(workers=4) as fleet:
        await hold(fleet, fleet.workers[2], in_host=HASHES)
        fleet.ask(LONG)
        assert (await fleet.workers[2].next_command()).request.fetch is None


@pytest.mark.parametrize(("identity", "fetches"), [(IDENTITY, True), (UNLIKE, False)])
async def test_a_swamped_workers_prefix_is_fetched_only_by_one_like_it(identity, fetches):
    fleet = ScriptedFleet()
    holder, other = fleet.workers
    holder.load, other.identity = SWAMPED, identity
    async with fleet:
        await hold(fleet, holder, stored=HASHES)
        fleet.ask(LONG)
        expected = Fetch(holder.peer, 62) if fetches else None
        assert (await other.next_command()).request.fetch == expected


async def test_a_draining_workers_peers_are_each_asked_once_for_a_share():
    fleet = ScriptedFleet(workers=4, prefill_workers=1)
    leaving, first, second, unlike = fleet.workers
    unlike.identity = UNLIKE
    async with fleet:
        await fleet.add_router()
        leaving.drain()
        orders = [await first.next_command(), await second.next_command()]
        assert all(isinstance(order, TakeOver) and order.peer == leaving.peer for order in orders)
        assert {(order.index, order.num_successors) for order in orders} == {(0, 2), (1, 2)}
        await asyncio.sleep(0.05)  # several more reports
        assert not any(worker.received for worker in fleet.workers + fleet.prefillers)


async def test_a_long_prompt_is_prefilled_apart_and_does_not_count_as_cached():
    async with ScriptedFleet(workers=1, prefill_workers=1) as fleet:
        [worker], [prefiller], call = fleet.workers, fleet.prefillers, fleet.ask(LONG)
        first = await prefiller.next_command()
        assert first.request.prefill_only and first.request.stops.max_tokens == 0
        prefiller.finish(first, cached_tokens=32)
        second = await worker.next_command()
        assert second.request == replace(LONG, id="r/2", fetch=Fetch(prefiller.peer, 62))
        assert not call.done()
        worker.finish(second, cached_tokens=992)
        [output] = [output async for output in await call]
        assert (output.prefill.cached_tokens, call.result().worker_id) == (32, "w0")
        counts = ("prompt_tokens", "cached_tokens", "predicted_cached_tokens", "split_prefills")
        assert [fleet.count(f"{name}_total") for name in counts] == [1000, 32, 0, 1]


@pytest.mark.parametrize(
    "asked",
    [
        request(prompt=range(50_000, 50_050)),
        request(prompt=range(1500)),
        request(prompt=range(7, 1007), prompt_logprobs=True),
    ],
    ids=["short", "a cached turn", "prompt logprobs"],
)
async def test_other_prompts_stay_with_the_worker_that_answers(asked):
    async with ScriptedFleet(workers=1, prefill_workers=1) as fleet:
        await hold(fleet, fleet.workers[0], stored=HASHES)
        fleet.ask(asked)
        assert (await fleet.workers[0].next_command()).request == replace(asked, id="r/1")


@pytest.mark.parametrize("error", [None, Overloaded("full"), InvalidRequest("too long")])
async def test_a_prefill_worker_that_dies_or_refuses_fails_nothing(error):
    async with ScriptedFleet(workers=1, prefill_workers=2, max_moves=0) as fleet:
        call = fleet.ask(LONG)
        await until(lambda: any(each.received for each in fleet.prefillers))
        [prefiller] = [each for each in fleet.prefillers if each.received]
        if error:
            prefiller.say([Output("r/1", finished=True, error=error)])
        else:
            prefiller.die()
        command = await fleet.workers[0].next_command()
        assert command.moved and command.request == replace(LONG, id="r/2")
        fleet.workers[0].finish(command)
        assert [output.finished async for output in await call] == [True]


async def test_a_caller_that_leaves_during_a_split_prefill_cancels_it():
    async with ScriptedFleet(workers=1, prefill_workers=1) as fleet:
        call = fleet.ask(LONG)
        await fleet.prefillers[0].next_command()
        call.cancel()
        await until(lambda: fleet.prefillers[0].cancelled == ["r/1"])
        assert not fleet.router.balancer.in_flight("p0") and not fleet.workers[0].received


@pytest.mark.parametrize("last", ["confirms", "dies", "is silent"])
async def test_a_reset_succeeds_only_once_every_worker_has_confirmed_it(last, monkeypatch):
    monkeypatch.setattr(resets, "RESET_TIMEOUT_S", 0.2 if last == "is silent" else 20)
    async with ScriptedFleet(workers=1, prefill_workers=1) as fleet:
        [worker], [prefiller] = fleet.workers, fleet.prefillers
        call = asyncio.create_task(fleet.router.reset_cache("ann"))
        command = await worker.next_command()
        assert command.tenant == "ann" and await prefiller.next_command() == command
        worker.say(reset=command.request_id)
        if last == "confirms":
            prefiller.say(reset=command.request_id)
            assert sorted(await call) == ["p0", "w0"]
            return
        if last == "dies":
            prefiller.die()
        with pytest.raises(Unavailable, match="p0 did not confirm"):
            await call


async def test_each_tiers_figures_reach_the_metrics_and_the_list_of_workers():
    fleet = ScriptedFleet(workers=1, prefill_workers=1)
    fleet.workers[0].stats = Stats(tiers={HOST: TierStats(bytes_held=7, hit_tokens=48, load_s=0.5)})
    async with fleet:
        page = MetricsPage({"fake": fleet.router.connections()}, {}).render().decode()
        listed = {each["id"]: each for each in fleet.router.workers()}
    for line in (
        'kv_tier_hit_tokens_total{model="fake",tier="host",worker="w0"} 48.0',
        'kv_tier_load_seconds_total{model="fake",tier="host",worker="w0"} 0.5',
        'kv_tier_bytes_used{model="fake",tier="disk",worker="w0"} 0.0',
        'workers_ready{model="fake"} 1.0',
    ):
        assert f"\nprefixserve_{line}\n" in page
    host = listed["w0"]["tiers"]["host"]
    assert (host["bytes_held"], host["rates"]["token_s"]) == (7, 1e-6)
    assert (listed["w0"]["role"], listed["p0"]["role"]) == ("generate", "prefill")
