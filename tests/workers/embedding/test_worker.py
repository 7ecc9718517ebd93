import asyncio
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from prefixserve.workers.common.protocol.encoding import EmbedRequest
from prefixserve.workers.common.protocol.errors import InvalidRequest, RequestError
from prefixserve.workers.embedding import worker as worker_module
from support.encoders import encode, save_tiny_encoder, start_worker
from support.fake_fleet import until

HUGE = EmbedRequest([[2, *[7] * 14, 3]] * 200)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def worker(folder):
    return start_worker(folder, max_length=16, streams_per_batch=2)


class Gate:
    """Holds a worker's forward passes until it is opened, and notes how many items each has."""

    def __init__(self, worker):
        self.sizes, self._open, self._run = [], threading.Event(), worker.model.run
        self._worker, worker.model.run = worker, self

    def __call__(self, items, outputs):
        self.sizes.append(len(items))
        assert self._open.wait(30)
        return self._run(items, outputs)

    async def queue(self, request):
        before = self._worker.requests
        task = asyncio.create_task(self._worker.encode(request))
        while not (self._worker.requests > before and self.sizes):
            await asyncio.sleep(0.001)
        return task

    def open(self):
        self._open.set()


def test_a_lone_request_starts_at_once_and_those_behind_it_share_a_pass(worker):
    requests = [EmbedRequest([[2, 5 + i, 3], [2, 3]]) for i in range(4)]
    alone = [encode(worker, request).rows for request in requests]
    gate = Gate(worker)

    async def together():
        tasks = [await gate.queue(request) for request in requests]
        gate.open()
        return await asyncio.gather(*tasks)

    for expected, result in zip(alone, asyncio.run(together()), strict=True):
        assert np.array_equal(result.rows, expected)
        assert result.tokens == 5
    assert gate.sizes == [2, 6]


def test_a_small_request_overtakes_a_huge_one_and_a_bad_one_harms_neither(worker):
    gate = Gate(worker)

    async def race():
        huge, small = await gate.queue(HUGE), await gate.queue(EmbedRequest(["a"]))
        with pytest.raises(InvalidRequest):
            await worker.encode(EmbedRequest([[2, *[7] * 65, 3]]))
        gate.open()
        await small
        assert len(gate.sizes) <= 4
        assert len((await huge).rows) == 200

    asyncio.run(race())


def test_a_cancelled_request_runs_no_further(worker):
    gate = Gate(worker)

    async def cancel():
        huge = await gate.queue(HUGE)
        huge.cancel()
        await asyncio.wait([huge])
        assert (worker.requests, worker.waiting_tokens) == (0, 0)
        gate.open()
        await worker.encode(EmbedRequest(["a"]))

    asyncio.run(cancel())
    assert gate.sizes == [2, 1]


def test_only_a_pass_that_makes_no_progress_counts_as_stalled(worker):
    gate = Gate(worker)

    async def stall():
        request = await gate.queue(EmbedRequest(["a"]))
        assert worker.healthy(stall_timeout_s=600)
        await until(lambda: not worker.healthy(stall_timeout_s=0))
        gate.open()
        await request

    asyncio.run(stall())
    assert worker.healthy(stall_timeout_s=0)


def test_a_layer_of_a_long_input_may_take_long_on_a_slow_device(worker, monkeypatch):
    now_s, health, run = [time.monotonic()], [], worker.model.run
    monkeypatch.setattr(worker_module, "time", SimpleNamespace(monotonic=lambda: now_s[0]))

    def take_two_seconds_for_each_token(items, outputs):
        """As if it were all one layer. It then hangs for an hour."""
        rows = run(items, outputs)
        worker.model.encoder.progress_at = began_s = now_s[0]
        pass_s = 2 * sum(len(item.token_ids) for item in items)
        for passed_s in (pass_s * 0.9, 3600):
            now_s[0] = began_s + passed_s
            health.append(worker.healthy(stall_timeout_s=30))
        now_s[0] = began_s + pass_s
        return rows

    monkeypatch.setattr(worker.model, "run", take_two_seconds_for_each_token)
    longest = [2, *[5] * (worker.model.recipe.max_tokens - 2), 3]
    encode(worker, EmbedRequest([longest, longest]))
    assert health == [False, False, True, False]  # until the first pass, it seemed to be fast


def test_a_failed_pass_fails_its_requests_and_three_in_a_row_fail_the_health_check(
    worker, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(worker.model, "run", lambda items, outputs: 1 / 0)
        for _ in range(3):
            assert worker.healthy(stall_timeout_s=600)
            with pytest.raises(RequestError, match="ZeroDivisionError"):
                encode(worker, EmbedRequest(["a"]))
    assert not worker.healthy(stall_timeout_s=600)
    assert encode(worker, EmbedRequest(["a"])).rows.shape == (1, 64)


def test_a_vector_that_is_not_finite_is_an_error(worker, monkeypatch):
    monkeypatch.setattr(
        worker.model, "run", lambda items, outputs: np.full((len(items), 4), np.nan)
    )
    with pytest.raises(RequestError, match="not finite"):
        encode(worker, EmbedRequest(["a"]))


def test_inputs_beyond_the_packing_budget_give_the_same_vectors(folder, worker):
    request = EmbedRequest([[2, *range(5, 3 + length), 3] for length in (3, 20, 66, 4)])
    roomy = start_worker(folder)
    assert np.array_equal(encode(worker, request).rows, encode(roomy, request).rows)
