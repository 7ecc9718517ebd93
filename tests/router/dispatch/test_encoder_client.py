"""The router's client for an encoder, on a handle that answers from a script."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry
from ray.exceptions import ActorDiedError

from prefixserve.configs.encoder import EncoderSettings
from prefixserve.configs.settings import FailoverSettings
from prefixserve.router.dispatch import encoders
from prefixserve.router.dispatch.encoders import EncoderClient, EncoderInstruments
from prefixserve.workers.protocol.encoding import EmbedRequest, Encoded, Pass
from prefixserve.workers.protocol.errors import InvalidRequest, Overloaded, Unavailable

REQUEST = EmbedRequest(["a"])
ANSWER = Encoded(np.zeros((1, 2), np.float32), 7, [Pass(0.25, 0.5), Pass(0.5, 0.5)])
SILENCE = None


class Rig:
    def __init__(self, *script, **failover):
        self.script, self.calls, self._registry = list(script), [], CollectorRegistry()
        self.client = EncoderClient(
            EncoderSettings(model="m", max_waiting_requests=1),
            FailoverSettings(**failover),
            SimpleNamespace(encode=SimpleNamespace(remote=self._call)),
            EncoderInstruments(self._registry),
        )

    def _call(self, request):
        self.calls.append(call := asyncio.get_running_loop().create_future())
        if isinstance(outcome := self.script.pop(0), ActorDiedError):
            call.set_exception(outcome)
        elif outcome is not SILENCE:
            call.set_result(outcome)
        return call

    def encode(self):
        return asyncio.run(self.client.encode(REQUEST))

    def metric(self, name, **labels):
        return self._registry.get_sample_value(
            f"prefixserve_encoder_{name}", {"model": "m"} | labels
        )


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(encoders, "SEARCH_S", 0.001)


def test_a_lost_workers_request_is_sent_again_and_counted_once():
    rig = Rig(ActorDiedError(), ANSWER)
    assert rig.metric("tokens_total") == rig.metric("batch_fill_ratio_count") == 0
    assert rig.encode() is ANSWER
    assert rig.metric("failovers_total") == rig.metric("requests_total", status="200") == 1
    assert rig.metric("tokens_total") == 7
    assert rig.metric("request_duration_seconds_count") == 1
    assert rig.metric("batch_fill_ratio_sum") == 0.75


@pytest.mark.parametrize(("max_moves", "attempts"), [(10, 3), (0, 1)])
def test_a_request_that_keeps_losing_workers_is_given_up(max_moves, attempts):
    rig = Rig(*[ActorDiedError()] * 9, max_moves=max_moves)
    with pytest.raises(Unavailable, match=f"loss of {attempts} workers"):
        rig.encode()
    assert len(rig.calls) == attempts
    assert rig.metric("requests_total", status="503") == 1


def test_a_workers_refusal_is_raised_and_not_retried():
    rig = Rig(InvalidRequest("too long"))
    with pytest.raises(InvalidRequest, match="too long"):
        rig.encode()
    assert (rig.metric("requests_total", status="400"), rig.metric("tokens_total")) == (1, 0)


def test_a_call_is_awaited_while_there_is_a_worker_and_no_longer(monkeypatch):
    looks = [["a worker"], ["a worker"], []]
    monkeypatch.setattr(encoders, "ask_all", lambda *_: asyncio.sleep(0, looks.pop(0)))
    rig = Rig(SILENCE, worker_wait_s=0)
    with pytest.raises(Unavailable, match="No worker for 'm' was ready"):
        rig.encode()
    assert not looks
    assert rig.calls[0].cancelled()


def test_a_full_queue_refuses_until_a_client_leaves():
    rig = Rig(SILENCE, ANSWER)

    async def crowd():
        first = asyncio.create_task(rig.client.encode(REQUEST))
        while not rig.calls:
            await asyncio.sleep(0)
        with pytest.raises(Overloaded):
            await rig.client.encode(REQUEST)
        first.cancel()
        await asyncio.wait([first])
        assert rig.calls[0].cancelled()
        await rig.client.encode(REQUEST)

    asyncio.run(crowd())
    assert [rig.metric("requests_total", status=s) for s in ("200", "429", "499")] == [1, 1, 1]
