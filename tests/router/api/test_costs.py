"""What a request can cost a router, whatever it combines and however it is sent."""

import json
import socket
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPResponse

import pytest

from prefixserve.configs.access import API_KEYS_VARIABLE
from prefixserve.router.api.server import http1
from prefixserve.router.api.server.uploads import UploadBudget
from prefixserve.router.frontend.grammars import checking
from prefixserve.workers.common import executors
from support.api_server import ApiServer, generating_model, wait_until
from support.scripted import Scripted

KB = 1024
FIELDS = {f"p{at}": {"type": "array", "uniqueItems": True} for at in range(50)}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"properties": FIELDS}}}


@pytest.fixture(scope="module")
def model(tiny_model):
    return generating_model(tiny_model, Scripted())


@pytest.fixture(scope="module")
def tight(model):
    limits = {"json_values": 100, "reply_tokens": 100, "body_timeout_s": 0.2}
    with ApiServer(model, limits=limits) as server:
        yield server


def begin(server, body, sent=None, key="none"):
    """A connection on which the first `sent` bytes of a completion have gone."""
    data = json.dumps(body).encode()
    client = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 20)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\n"
    client.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data[:sent])
    return client, data[sent:]


def reply(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read().decode()


def test_a_body_that_stalls_gets_a_408_and_its_connection_is_closed(tight):
    with begin(tight, {"prompt": "Hello"}, sent=5)[0] as client:
        status, text = reply(client)
        assert (status, client.recv(1)) == (408, b"")
    assert "0.2 seconds; 5 bytes did" in text


def test_a_spent_budget_refuses_the_most_stalled_upload_of_the_tenant_that_holds_most(
    model, monkeypatch
):
    monkeypatch.setenv(API_KEYS_VARIABLE, "a,b")
    reserved, reserve = {}, UploadBudget.reserve

    def note(budget, upload, size):
        reserve(budget, upload, size)
        reserved[upload] = size

    monkeypatch.setattr(UploadBudget, "reserve", note)
    body, limits = {"prompt": "Hi", "user": "x" * 100 * KB}, {"total_body_bytes": 350 * KB}
    settings = {"limits": limits | {"body_bytes": 200 * KB}}
    with ApiServer(model, **settings) as server, ExitStack() as stack:
        uploads = []
        for key in "baaa":
            uploads.append(begin(server, body, 100 * KB, key))
            stack.enter_context(uploads[-1][0])
            wait_until(lambda: sum(reserved.values()) == 100 * KB * len(uploads))
        status, text = reply(uploads.pop(1)[0])
        assert (status, "too many large bodies" in text) == (429, True)
        for client, rest in uploads:
            client.sendall(rest)
            assert reply(client)[0] == 200
        assert not any(upload.bytes for upload in reserved)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logit_bias", dict.fromkeys(map(str, range(20)), 1)),
        ("allowed_token_ids", [*range(20)]),
        ("stop", ["x" * 20]),
        ("stop_token_sequences", [[1] * 20]),
        ("bad_words", ["qzqzqzqzqz"]),
    ],
)
def test_an_option_counts_once_for_each_prompt(tight, field, value):
    def ask(prompts):
        return tight.http.post("/v1/completions", json={"prompt": ["a"] * prompts, field: value})

    assert ask(4).status_code == 200
    assert (ask(6).status_code, ask(6).json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize("field", ["echo", "return_token_ids"])
def test_an_echoed_prompt_counts_once_for_each_choice(tight, field):
    def ask(n):
        return tight.http.post("/v1/completions", json={"prompt": [5] * 10, "n": n, field: True})

    assert ask(10).status_code == 200
    assert f"{field} has 110 tokens" in ask(11).json()["error"]["message"]


def test_a_whole_reply_stops_when_its_logprobs_outgrow_the_limit(tight, model):
    body = {"prompt": "a", "n": 3, "logprobs": 20}
    error = tight.http.post("/v1/completions", json=body).json()["error"]
    assert (error["param"], model.generator.open_streams) == ("logprobs", 0)


def test_schemas_get_one_budget_of_time(model):
    with ApiServer(model, limits={"schema_cpu_s": 1e-9}) as server:
        answer = server.http.post(
            "/v1/completions", json={"prompt": "a", "response_format": SCHEMA}
        )
    assert answer.status_code == 400
    assert "checking it takes over" in answer.json()["error"]["message"]


def test_a_schema_is_checked_no_further_once_its_client_has_left(api, script, monkeypatch):
    checks, ended = [], threading.Event()

    def checkpoint():
        checks.append(None)
        executors._cancelled.get().wait(20)
        try:
            executors.raise_if_cancelled()
        finally:
            ended.set()

    monkeypatch.setattr(checking, "raise_if_cancelled", checkpoint)
    with begin(api, {"prompt": "a", "response_format": SCHEMA})[0]:
        wait_until(lambda: checks)
        assert api.http.post("/v1/completions", json={"prompt": "b"}).status_code == 200
    assert ended.wait(30)
    assert api.http.post("/v1/completions", json={"prompt": "b"}).status_code == 200
    assert (len(checks), len(script.requests)) == (1, 2)


CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n0\r\n"


@pytest.mark.parametrize("before", [b"", CHUNKED], ids=["headers", "trailers"])
def test_a_head_that_never_ends_is_cut_off(tight, monkeypatch, before):
    monkeypatch.setattr(http1, "HEAD_BYTES", 4 * KB)
    with socket.create_connection(("127.0.0.1", tight.http.base_url.port), 20) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\n" + before + b"X: " + b"x" * 5 * KB)
        assert reply(client) == (400, "The request's headers are over 4096 bytes.")
    for _ in range(3):  # a connection's requests, and their bodies, do not add up
        body, headers = {"prompt": "Hi", "user": "x" * 9 * KB}, {"x": "x" * 3 * KB}
        assert tight.http.post("/v1/completions", json=body, headers=headers).is_success


def test_a_head_that_stalls_is_cut_off(tight, monkeypatch):
    monkeypatch.setattr(http1, "HEAD_TIMEOUT_S", 0.1)
    with socket.create_connection(("127.0.0.1", tight.http.base_url.port), 20) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost")
        assert reply(client) == (400, "The request's headers took over 0.1 seconds.")


SEARCHING = (
    "{% for a in messages %}{% for b in messages %}{% for c in messages %}"
    "{% endfor %}{% endfor %}{% endfor %}Hi"
)


def chat_of(messages):
    return {"messages": [{"role": "user", "content": "a"}] * messages}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/tokenize"])
def test_a_template_that_searches_its_history_runs_out_of_time(tiny_model, route):
    model = generating_model(tiny_model, Scripted(), chat_template=SEARCHING)
    with ApiServer(model, limits={"template_cpu_s": 0.2}) as server:
        refused = server.http.post(route, json=chat_of(4000))
        assert refused.status_code == 400 and "over this server's 0.2 seconds" in refused.text
        assert server.http.post(route, json=chat_of(3)).is_success


def test_a_template_stops_when_its_client_leaves(tiny_model, monkeypatch):
    model = generating_model(tiny_model, Scripted(), chat_template=SEARCHING)
    render, started, ended = model.template.render, threading.Event(), []

    def noted(*arguments, **named):
        started.set()
        try:
            return render(*arguments, **named)
        except BaseException as error:
            ended.append(type(error))
            raise

    monkeypatch.setattr(model.template, "render", noted)
    with ApiServer(model, limits={"template_cpu_s": 100}) as server:
        with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(chat_of(4000)))
            assert started.wait(60)
        wait_until(lambda: ended)
    assert ended == [executors.Abandoned]
