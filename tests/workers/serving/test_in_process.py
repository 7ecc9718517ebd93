import asyncio
import subprocess
import sys
import threading
import weakref

import pytest

from prefixserve.workers.common.protocol.encoding import EmbedRequest
from prefixserve.workers.common.protocol.errors import InvalidRequest, TimedOut, Unavailable
from prefixserve.workers.common.protocol.requests import Request, Sampling, Stops
from prefixserve.workers.serving import in_process
from prefixserve.workers.serving.in_process import InProcessEncoder, InProcessGenerator
from support.encoders import save_tiny_encoder, start_worker
from support.engines import make_engine, run
from support.fake_fleet import until


@pytest.fixture(autouse=True)
def quick_watchdog(monkeypatch):
    monkeypatch.setattr(in_process, "HEALTH_POLL_S", 0.005)


@pytest.fixture
def engine(tiny_model):
    return make_engine(tiny_model)


def request(prompt=(5, 6, 7), max_tokens=6):
    return Request("same", list(prompt), Stops(max_tokens), Sampling(seed=3))


async def tokens(generator, asked, timeout_s=None):
    stream = await generator.generate(asked, timeout_s)
    return [token async for output in stream for token in output.deltas[0].token_ids]


async def together(*calls):
    return await asyncio.gather(*calls, return_exceptions=True)


def hold(monkeypatch, owner, method):
    """The method waits until the event is set."""
    go, original = threading.Event(), getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: go.wait(20) and original(*args))
    return go


def test_requests_with_one_id_get_their_own_answers_and_a_bad_one_harms_none(engine):
    good = [request(), request([8, 9])]
    expected = [run(engine, each)[0].deltas[0].token_ids for each in good]
    with InProcessGenerator(engine) as generator:
        for _ in range(2):  # each time on a new event loop
            calls = [tokens(generator, each) for each in (request([]), *good)]
            refusal, *answers = asyncio.run(together(*calls))
            assert isinstance(refusal, InvalidRequest) and answers == expected


def test_a_timeout_ends_the_request_and_frees_it(engine, monkeypatch):
    go = hold(monkeypatch, engine.runner, "submit")
    with InProcessGenerator(engine) as generator:
        with pytest.raises(TimedOut):
            asyncio.run(tokens(generator, request(max_tokens=200), 0.05))
        go.set()
        asyncio.run(until(lambda: engine.idle))
        assert engine.stats.steps <= 2


def test_a_stream_left_open_on_a_closed_event_loop_does_not_stop_the_engine(engine, monkeypatch):
    go = hold(monkeypatch, engine.runner, "submit")  # so that its outputs come after the close
    with InProcessGenerator(engine) as generator:
        asyncio.run(generator.generate(request(max_tokens=200), None))
        go.set()
        assert len(asyncio.run(tokens(generator, request()))) == 6


@pytest.mark.parametrize("fault", ["dies", "stalls"])
def test_a_failed_engine_fails_every_waiter_and_every_later_request(engine, monkeypatch, fault):
    go = hold(monkeypatch, engine.runner, "submit")
    if fault == "dies":
        monkeypatch.setattr(engine.runner, "submit", lambda step: 1 / 0)
    with InProcessGenerator(engine, 0.05 if fault == "stalls" else 60) as generator:
        for _ in range(2):
            results = asyncio.run(together(*(tokens(generator, request()) for _ in range(3))))
            assert [type(result) for result in results] == [Unavailable] * 3
        go.set()


def test_closing_fails_the_unfinished_requests_and_frees_the_engine(tiny_model, monkeypatch):
    engine = make_engine(tiny_model)
    generator, freed = InProcessGenerator(engine), weakref.ref(engine)
    go, stop = hold(monkeypatch, engine.runner, "submit"), generator.loop.stop
    # No step ends until the generator is closing, so the request cannot finish first.
    monkeypatch.setattr(generator.loop, "stop", lambda: (go.set(), stop()))
    del engine

    async def close_under_a_stream():
        stream = await generator.generate(request(max_tokens=200), None)
        generator.close()
        [output async for output in stream]

    with pytest.raises(Unavailable, match="closed"):
        asyncio.run(close_under_a_stream())
    generator.close()
    assert freed() is None


@pytest.fixture
def encoder(tmp_path):
    with InProcessEncoder(start_worker(save_tiny_encoder(tmp_path))) as encoder:
        yield encoder


def test_an_encoder_answers_with_the_ids_that_it_was_fed_until_it_is_closed(encoder):
    answer = asyncio.run(encoder.encode(EmbedRequest([[2, 6, 3], [2, 3]])))
    assert (len(answer.rows), answer.tokens, answer.token_ids) == (2, 5, [[2, 6, 3], [2, 3]])
    encoder.close()
    with pytest.raises(Unavailable, match="closed"):
        asyncio.run(encoder.encode(EmbedRequest([[2, 3]])))


@pytest.mark.parametrize(("timeout_s", "error"), [(0.02, TimedOut), (None, Unavailable)])
def test_a_stuck_encoder_leaves_nobody_waiting(encoder, monkeypatch, timeout_s, error):
    go = hold(monkeypatch, encoder.worker.model, "run")
    if error is Unavailable:  # or the stall could come before the timeout
        monkeypatch.setattr(encoder, "_stall_timeout_s", 0.02)
    with pytest.raises(error):
        asyncio.run(encoder.encode(EmbedRequest([[2, 3]]), timeout_s))
    go.set()
    assert encoder.worker.requests == 0


def test_it_imports_neither_ray_nor_fastapi():
    code = f"import sys, {in_process.__name__}; assert not {{'ray', 'fastapi'}} & {{*sys.modules}}"
    subprocess.run([sys.executable, "-c", code], check=True)
