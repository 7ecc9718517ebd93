"""Failures, disconnects and the operator's routes."""

import json
import socket
import threading

import openai
import pytest

from prefixserve.workers.common.protocol.errors import (
    InvalidRequest,
    Overloaded,
    TimedOut,
    Unavailable,
)
from prefixserve.workers.engine.loop import EngineLoop
from support.api_server import wait_until
from support.replies import CHAT, COMPLETIONS, HELLO, chunks, events, post, refusal, whole
from support.scripted import HANG

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


def connect(server, **body):
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


@streamed_or_not
def test_a_reply_names_its_worker_and_closes_its_stream(api, script, stream):
    response = post(api, CHAT, stream=stream)
    assert response.headers["x-worker-id"] == "scripted"
    assert response.headers["x-request-id"] == script.last.id and script.last.id in response.text
    wait_until(lambda: script.open_streams == 0)


def test_the_first_token_is_sent_before_the_second_exists(api, script):
    script.script = ["first", HANG]
    with api.client.chat.completions.create(model="tiny", messages=HELLO, stream=True) as stream:
        delta = next(stream).choices[0].delta
    assert (delta.role, delta.content) == ("assistant", "first")


@streamed_or_not
@pytest.mark.parametrize("error", [Overloaded("full"), Unavailable("none")], ids=repr)
def test_a_refusal_keeps_its_status_and_says_when_to_retry(api, script, stream, error):
    script.refusal = error
    response = post(api, CHAT, stream=stream)
    assert refusal(response, error.status).message == error.message
    assert response.headers["retry-after"] == "1"
    assert not api.operations.refusals, "the generator has counted it"


@streamed_or_not
@pytest.mark.parametrize("error", [TimedOut("late"), InvalidRequest("bad")], ids=repr)
def test_a_failure_before_the_first_token_is_a_real_status(api, script, stream, error):
    script.script = [error]
    refusal(post(api, COMPLETIONS, prompt=["a", "b"], stream=stream), error.status)
    wait_until(lambda: script.open_streams == 0)


def test_a_failure_after_the_first_token_is_an_error_event(api, script):
    script.script = ["first", Unavailable("The worker died.")]
    stream = api.client.chat.completions.create(model="tiny", messages=HELLO, stream=True)
    assert next(stream).choices[0].delta.content == "first"
    with pytest.raises(openai.APIError, match="The worker died"):
        next(stream)
    refusal(post(api, CHAT), 503)


def test_a_bug_shows_the_client_nothing_of_itself(api, script):
    script.script = ["first", KeyError("secret")]
    last = events(post(api, CHAT, stream=True))[-1]
    assert last["error"]["type"] == "server_error" and "secret" not in str(last)
    response = api.http.post(CHAT, json={"messages": HELLO}, headers={"connection": "close"})
    assert "secret" not in refusal(response, 500).message


@streamed_or_not
@pytest.mark.parametrize("prompts", [1, 3])
@pytest.mark.parametrize("said", [[], ["first"]], ids=["queued", "decoding"])
def test_a_disconnect_closes_every_stream(api, script, stream, prompts, said):
    script.script = [*said, HANG]
    with connect(api, prompt=["a"] * prompts, stream=stream):
        wait_until(lambda: script.open_streams == prompts)
    wait_until(lambda: script.open_streams == 0)


@streamed_or_not
def test_a_disconnect_frees_the_engine(live, stream, monkeypatch):
    """The engine stands still after its second step, so the request cannot end by itself."""
    engine, step = live.engine, EngineLoop._step
    wait_until(lambda: engine.idle)
    held_at, released = engine.stats.steps + 2, threading.Event()

    def step_unless_held(loop):
        is_held = loop._engine is engine and engine.stats.steps >= held_at and not engine.idle
        if is_held and not released.wait(0.001):
            loop._deliver_and_receive()  # takes in messages, such as a cancellation
        else:
            step(loop)

    monkeypatch.setattr(EngineLoop, "_step", step_unless_held)
    body = {"prompt": "a", "n": 4, "max_tokens": 100, "ignore_eos": True, "speculative": False}
    try:
        with connect(live, stream=stream, **body):
            wait_until(lambda: engine.stats.steps >= held_at)
            assert not engine.idle and engine.load().blocks_used > 0
        wait_until(lambda: engine.idle and engine.load().blocks_used == 0, 20)
    finally:
        released.set()


def test_a_long_list_of_prompts_goes_to_the_workers_a_part_at_a_time(api, script):
    script.script = [HANG]
    with connect(api, prompt=["a"] * 200):
        wait_until(lambda: script.open_streams >= 64)
        api.http.get("/health")
        assert script.open_streams == 64
    script.script = ["x"]
    choices = whole(api, COMPLETIONS, prompt=[str(at) for at in range(200)], echo=True)["choices"]
    assert [choice["text"] for choice in choices] == [f"{at}x" for at in range(200)]


def test_continuous_usage_counts_up_in_every_chunk(api):
    found = chunks(api, CHAT, stream_options={"continuous_usage_stats": True})
    assert [chunk["usage"]["completion_tokens"] for chunk in found] == [1, 2]


def test_health_answers_while_no_worker_is_ready(api, monkeypatch):
    assert api.http.get("/ready").status_code == 200
    monkeypatch.setattr(api.operations, "is_ready", False)
    refusal(api.http.get("/ready"), 503)
    assert api.http.get("/health").status_code == 200
    assert api.http.get("/metrics").headers["content-type"].startswith("text/plain; version=")


def test_a_wrong_path_or_method_gets_the_error_shape_too(api):
    assert "/v2/chat" in refusal(api.http.get("/v2/chat"), 404).message
    refusal(api.http.get(CHAT), 405)
