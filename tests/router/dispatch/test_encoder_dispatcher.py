"""A real dispatcher and real hosts on loopback, over encoders that the test answers for."""

import asyncio
import os
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from prefixserve.configs.encoder import EncoderSettings
from prefixserve.configs.settings import FailoverSettings
from prefixserve.router.dispatch.encoders import EncoderDispatcher
from prefixserve.router.dispatch.telemetry.encoder_metrics import EncoderInstruments
from prefixserve.workers.common.protocol.encoding import (
    EmbedRequest,
    Encoded,
    ForwardPass,
    RerankRequest,
)
from prefixserve.workers.common.protocol.errors import (
    InvalidRequest,
    Overloaded,
    RequestError,
    Unavailable,
)
from prefixserve.workers.common.protocol.requests import Tenant
from prefixserve.workers.common.transport import link
from prefixserve.workers.serving.links.encoder_server import EncoderServer
from support.fake_fleet import until

pytestmark = pytest.mark.anyio

REQUEST = EmbedRequest(["a"])
PASSES = [ForwardPass(0.25, 0.5), ForwardPass(0.5, 0.5)]
ANSWER = Encoded(np.array([[1, 2]], np.float32), 7, PASSES)


class FakeEncoder:
    backend, waiting_tokens, requests, alive, busy = "fake", 0, 0, True, False
    model = SimpleNamespace(recipe=SimpleNamespace(reranks=False, task="embed", max_tokens=256))
    version = SimpleNamespace(id="fake")

    def __init__(self, calls):
        self._calls = calls

    def healthy(self, stall_timeout_s):
        return self.alive

    async def encode(self, request, on_queued):
        answer = asyncio.get_running_loop().create_future()
        self._calls.append(SimpleNamespace(worker=self, request=request, answer=answer))
        self.requests += 1
        try:
            on_queued()
            return await answer
        finally:
            self.requests -= 1


class Rig:
    def __init__(self, workers=1, queue=1, **failover):
        self.calls, self._registry = [], CollectorRegistry()
        self.servers = [EncoderServer(f"e{n}", FakeEncoder(self.calls), 30) for n in range(workers)]
        self.router = EncoderDispatcher(
            EncoderSettings(model="m", workers=workers, max_waiting_requests=queue),
            FailoverSettings(**failover),
            lambda: asyncio.sleep(0, self._found),
            EncoderInstruments(self._registry),
        )

    async def __aenter__(self):
        self._found = [
            link.make_handshake(await host.start("127.0.0.1", "node")) for host in self.servers
        ]
        await self.router.fleet.start()
        return self

    async def __aexit__(self, *_):
        self.router.fleet.stop()
        await asyncio.gather(*(host.stop(0) for host in self.servers))

    async def add_worker(self):
        self.servers.append(EncoderServer(f"e{len(self.servers)}", FakeEncoder(self.calls), 30))
        self._found.append(link.make_handshake(await self.servers[-1].start("127.0.0.1", "node")))

    async def send(self, request=REQUEST):
        """The client's task and the worker's call, once the request has arrived."""
        before, task = len(self.calls), asyncio.create_task(self.router.encode(request))
        await until(lambda: len(self.calls) > before)
        return task, self.calls[-1]

    async def lose(self, attempt):
        await until(lambda: len(self.calls) > attempt)
        self.calls[attempt].worker.alive = False

    def metric(self, name, **labels):
        return self._registry.get_sample_value(
            f"prefixserve_encoder_{name}", {"model": "m"} | labels
        )


async def test_a_lost_workers_request_is_sent_again_and_counted_once():
    async with Rig(workers=2) as rig:
        assert rig.metric("tokens_total") == rig.metric("batch_fill_ratio_count") == 0
        task, _ = await rig.send()
        await rig.lose(0)
        await until(lambda: len(rig.calls) == 2)
        rig.calls[1].answer.set_result(ANSWER)
        assert (await task).rows.tolist() == [[1, 2]]
        assert rig.metric("failovers_total") == rig.metric("requests_total", status="200") == 1
        assert rig.metric("tokens_total") == 7
        assert rig.metric("request_duration_seconds_count") == 1
        assert rig.metric("batch_fill_ratio_sum") == 0.75


@pytest.mark.parametrize(("max_moves", "attempts"), [(10, 3), (0, 1)])
async def test_a_request_that_keeps_losing_workers_is_given_up(max_moves, attempts):
    async with Rig(workers=5, max_moves=max_moves) as rig:
        task, _ = await rig.send()
        for attempt in range(attempts):
            await rig.lose(attempt)
        with pytest.raises(Unavailable, match=f"loss of {attempts} workers"):
            await task
        assert len(rig.calls) == attempts
        assert rig.metric("requests_total", status="503") == 1


async def test_requests_that_lost_two_workers_together_then_run_one_at_a_time():
    async with Rig(workers=1, queue=2) as rig:
        tasks = [(await rig.send())[0] for _ in range(2)]
        for calls in (2, 4):
            await until(lambda: len(rig.calls) == calls)  # noqa: B023
            await rig.lose(calls - 1)
            await rig.add_worker()
        await until(lambda: len(rig.calls) == 5)
        await until(lambda: rig.servers[-1].requests == 2)  # the other has come, and waits
        assert len(rig.calls) == 5
        await rig.lose(4)
        await rig.add_worker()
        await until(lambda: len(rig.calls) == 6)
        [error] = [task.exception() for task in tasks if task.done()]
        assert error.status == 503 and not error.harmful  # a lost worker proves nothing
        for task in tasks:
            task.cancel()


@pytest.mark.parametrize(
    ("error", "status"),
    [(InvalidRequest("too long"), 400), (Overloaded("wait"), 429), (KeyError(), 500)],
)
async def test_a_workers_refusal_is_raised_and_not_retried(error, status):
    async with Rig(workers=2) as rig:
        task, call = await rig.send()
        call.answer.set_exception(error)
        with pytest.raises(RequestError, match=str(error) or "could not run") as raised:
            await task
        assert (raised.value.status, len(rig.calls)) == (status, 1)
        assert rig.metric("requests_total", status=str(status)) == 1
        assert rig.metric("tokens_total") == 0


async def test_a_request_is_awaited_while_there_is_a_worker_and_no_longer():
    async with Rig(worker_wait_s=0) as rig:
        task, call = await rig.send()
        assert not (await asyncio.wait([task], timeout=0.05))[0]
        await rig.lose(0)
        with pytest.raises(Unavailable, match="No worker for 'm' was ready"):
            await task
        await until(call.answer.cancelled)


async def test_a_full_queue_refuses_until_a_client_leaves():
    async with Rig() as rig:
        first, call = await rig.send()
        with pytest.raises(Overloaded):
            await rig.router.encode(REQUEST)
        first.cancel()
        await until(call.answer.cancelled)
        task, call = await rig.send()
        call.answer.set_result(ANSWER)
        await task
        assert [rig.metric("requests_total", status=s) for s in ("200", "429", "499")] == [1, 1, 1]


async def test_requests_go_to_the_shortest_queue_and_the_workers_entries_show_them():
    requests = [EmbedRequest([[1, 2]]), RerankRequest("q\ud800", ["d"]), REQUEST, REQUEST]
    async with Rig(workers=2, queue=2) as rig:
        sent = [await rig.send(request) for request in requests]
        assert [call.request for _, call in sent] == requests
        await until(lambda: [entry["requests"] for entry in rig.router.workers()] == [2, 2])
        assert min(rig.router.workers(), key=lambda entry: entry["id"]) == {
            "model": "m",
            "state": "ready",
            "id": "e0",
            "pid": os.getpid(),
            "node": "node",
            "backend": "fake",
            "version": "fake",
            "reranks": False,
            "task": "embed",
            "max_input_tokens": 256,
            "requests": 2,
            "waiting_tokens": 0,
        }
        for task, _ in sent:
            task.cancel()
        await until(lambda: [entry["requests"] for entry in rig.router.workers()] == [0, 0])


async def test_a_draining_encoder_sends_the_whole_of_a_large_answer_before_it_stops():
    async with Rig() as rig:
        task, call = await rig.send()
        stopping = asyncio.create_task(rig.servers[0].stop(60))
        await until(lambda: not rig.router.fleet.ready)
        call.answer.set_result(Encoded(np.ones((2048, 4096), np.float32), 7))
        assert (await task).rows.shape == (2048, 4096)
        await stopping
        assert rig.metric("failovers_total") == 0


async def test_a_full_queue_takes_a_tenant_under_its_share():
    loud, quiet = (EmbedRequest(["a"], tenant=Tenant(name, 2)) for name in ("loud", "quiet"))
    async with Rig(queue=2) as rig:
        tasks = [(await rig.send(each))[0] for each in (loud, loud, quiet)]
        assert [call.request.tenant for call in rig.calls[1:]] == [loud.tenant, quiet.tenant]
        with pytest.raises(Overloaded):
            await rig.router.encode(loud)
        for task in tasks:
            task.cancel()
