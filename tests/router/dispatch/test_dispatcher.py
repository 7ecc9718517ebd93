import asyncio
import json
import logging
import math
from collections import Counter
from dataclasses import replace

import pytest

from prefixserve.configs.settings import FailoverSettings
from prefixserve.router.dispatch import dispatcher
from prefixserve.router.dispatch.telemetry.generation_metrics import OUTCOMES
from prefixserve.workers.common.protocol.errors import (
    InvalidRequest,
    Overloaded,
    RequestError,
    TimedOut,
    Unavailable,
)
from prefixserve.workers.common.protocol.requests import Sampling, Stops
from support.fake_fleet import FakeFleet, answer, request, text_of, until

pytestmark = pytest.mark.anyio


async def test_the_first_token_arrives_before_the_second_exists():
    async with FakeFleet() as fleet:
        stream = await fleet.router.generate(request(), None)
        fleet.engines[stream.worker_id].step()
        first = await anext(aiter(stream))
        assert (first.request_id, first.deltas[0].token_ids) == ("r", answer(request())[:1])


async def test_a_reader_that_is_behind_gets_one_merged_output_and_stalls_nobody():
    async with FakeFleet(workers=1) as fleet:
        slow = await fleet.router.generate(request("slow", max_tokens=30), None)
        await fleet.finish(await fleet.router.generate(request(max_tokens=40), None))
        assert fleet.is_idle()
        [output] = [output async for output in slow]
        assert output.deltas[0].text == text_of(answer(request(max_tokens=30)))


async def test_a_second_turn_goes_to_the_worker_that_holds_the_first():
    async with FakeFleet(workers=3) as fleet:
        for chat in range(4):
            first = await fleet.router.generate(request(prompt=[chat] * 200), None)
            await fleet.finish(first)
            second = await fleet.router.generate(request(prompt=[chat] * 200 + [9] * 40), None)
            assert second.worker_id == first.worker_id
            assert (await fleet.finish(second)).prefill.cached_tokens == 192
        assert fleet.count("predicted_cached_tokens_total") == 4 * 192
        assert fleet.count("cached_tokens_total") == 4 * 192


async def test_a_router_that_starts_late_learns_what_the_workers_hold():
    async with FakeFleet(workers=4) as fleet:
        first = await fleet.router.generate(request(prompt=range(200)), None)
        await fleet.finish(first)
        late = await fleet.add_router()
        assert len(late.balancer.index) == 12
        assert (await late.generate(request(prompt=range(220)), None)).worker_id == first.worker_id


async def test_a_link_that_is_opened_again_starts_from_a_snapshot():
    async with FakeFleet(workers=1) as fleet:
        await fleet.finish(await fleet.router.generate(request(prompt=range(64)), None))
        await until(lambda: len(fleet.router.balancer.index) == 4)
        await fleet.kill("w0")
        fleet.engines["w0"].held, fleet.engines["w0"].alive = {b"only this"}, True
        match = fleet.router.balancer.index.match
        await until(lambda: {w: m.depth for w, m in match([b"only this"]).items()} == {"w0": 1})
        assert len(fleet.router.balancer.index) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"salt": "\ud800", "stops": Stops(2, strings=("\udfff",))},
        {"sampling": Sampling(seed=2**64, top_k=10**30, logit_bias={7: -math.inf})},
    ],
)
async def test_what_messagepack_cannot_hold_reaches_the_worker_unchanged(fields):
    asked = replace(request(), **fields)
    async with FakeFleet(workers=1) as fleet:
        await fleet.router.generate(asked, None)
        assert fleet.engines["w0"].jobs["r/1"][0] == replace(asked, id="r/1")


@pytest.mark.parametrize(
    ("grammar", "message"), [(object(), "could not be sent"), (5, r"request\.grammar")]
)
async def test_a_request_that_cannot_cross_the_link_fails_alone(grammar, message):
    async with FakeFleet(workers=1) as fleet:
        other = await fleet.router.generate(request("other"), None)
        with pytest.raises(RequestError, match=message):
            await fleet.router.generate(request(grammar=grammar), None)
        assert (await fleet.finish(other)).deltas[0].token_ids == answer(request())
        assert fleet.count("failovers_total") == 0 and fleet.is_idle()


async def test_a_burst_of_unrelated_prompts_is_split_evenly():
    async with FakeFleet(workers=4) as fleet:
        burst = [fleet.router.generate(request(str(n), [n] * 100), None) for n in range(40)]
        shares = Counter(stream.worker_id for stream in await asyncio.gather(*burst))
        assert list(shares.values()) == [10] * 4


async def test_the_excess_over_the_queues_is_refused_whichever_router_filled_them():
    async with FakeFleet(max_running_sequences=2, max_waiting_requests=1) as fleet:
        routers = [fleet.router, await fleet.add_router()]
        burst = [routers[n % 2].generate(request(str(n)), None) for n in range(20)]
        results = await asyncio.gather(*burst, return_exceptions=True)
        assert sum(isinstance(result, Overloaded) for result in results) == 14
        assert fleet.count("requests_total", outcome="overloaded") == 14
        for stream in results:
            if not isinstance(stream, Overloaded):
                await fleet.finish(stream)
        assert fleet.is_idle()


async def test_a_workers_refusal_is_raised_before_there_is_a_stream():
    async with FakeFleet() as fleet:
        with pytest.raises(InvalidRequest, match="5000 tokens"):
            await fleet.router.generate(request(prompt=range(5000)), None)
        assert fleet.is_idle()


@pytest.mark.parametrize("steps", [0, 2])
async def test_closing_a_stream_frees_the_worker_and_the_reservation(steps):
    async with FakeFleet() as fleet:
        stream = await fleet.router.generate(request(), None)
        fleet.engines[stream.worker_id].step(steps)
        stream.close()
        stream.close()
        await until(fleet.is_idle)
        assert fleet.count("requests_total", outcome="cancelled") == 1


@pytest.mark.parametrize("grammar", [None, "prepared on a thread"])
async def test_a_caller_that_leaves_before_acceptance_leaves_nothing(grammar):
    async with FakeFleet(workers=1) as fleet:
        call = asyncio.create_task(fleet.router.generate(request(grammar=grammar), None))
        await asyncio.sleep(0)
        assert fleet.router.balancer.in_flight("w0") == 1
        call.cancel()
        await fleet.finish(await fleet.router.generate(request("next", grammar=grammar), None))
        await until(fleet.is_idle)


async def test_a_timeout_ends_the_request_and_frees_it():
    async with FakeFleet() as fleet:
        with pytest.raises(TimedOut, match="timeout"):
            [_ async for _ in await fleet.router.generate(request(), 0.05)]
        await until(fleet.is_idle)


async def test_a_dead_routers_requests_are_cancelled():
    async with FakeFleet() as fleet:
        await fleet.router.generate(request(), None)
        fleet.router.fleet.stop()
        await until(fleet.is_idle)


async def test_each_request_is_counted_and_logged_once_even_if_ids_repeat_in_turn(caplog):
    caplog.set_level(logging.INFO, "prefixserve.requests")
    async with FakeFleet() as fleet:
        assert [fleet.count("requests_total", outcome=o) for o in OUTCOMES] == [0] * len(OUTCOMES)
        for max_tokens in (1, 4):
            stream = await fleet.router.generate(request(max_tokens=max_tokens, n=2), None)
            await fleet.finish(stream)
            stream.close()
        assert sum(fleet.count("requests_total", outcome=o) for o in OUTCOMES) == 2
        assert fleet.count("prompt_tokens_total") == 6
        assert fleet.count("generation_tokens_total") == 10
        assert fleet.count("time_to_first_token_seconds_count") == 2
        assert fleet.count("time_per_output_token_seconds_count") == 1
        lines = [json.loads(record.message) for record in caplog.records]
    assert [line["completion_tokens"] for line in lines] == [2, 8]
    assert lines[1].items() >= {"id": "r", "worker": stream.worker_id, "outcome": "length"}.items()


async def test_a_restarted_router_waits_for_a_missing_model_only_when_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(dispatcher, "RESTART_S", 0.01)
    async with FakeFleet(1, {"worker_wait_s": 0.01}) as fleet:
        await fleet.kill("w0")
        router = await fleet.add_router(restarted=True)
        with pytest.raises(Unavailable, match="No worker for 'fake'"):
            await router.worker_info()
        router._failover = FailoverSettings()  # however long the next worker takes to come
        asking = asyncio.create_task(router.worker_info())
        await fleet.add_worker()
        assert (await asking).backend == "fake"
