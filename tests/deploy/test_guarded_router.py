"""A whole router with keys, in Serve's local testing mode: its metrics, and how it stops."""

import threading
from contextlib import ExitStack

import pytest
from ray import serve
from ray.serve.config import HTTPOptions

from prefixserve.configs.access import ADMIN_KEY_VARIABLE, API_KEYS_VARIABLE
from prefixserve.deploy.app import build
from prefixserve.router import cluster
from prefixserve.workers.common.marked_encoder import MarkedEncoder
from prefixserve.workers.engine.loop import EngineLoop
from support.agent_replies import MESSAGES, RESPONSES, USUAL
from support.cluster import Endpoint, free_port
from support.replies import CHAT, COMPLETIONS, HELLO


@pytest.fixture
def router(tiny_model, tmp_path, monkeypatch):
    endpoint = Endpoint(free_port(), "key-of-ann")
    monkeypatch.setenv(API_KEYS_VARIABLE, "key-of-ann")
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, "boss")
    monkeypatch.setenv("PREFIXSERVE_TENANT_SECRET", "secret")
    monkeypatch.setattr(cluster, "http_options", lambda: (HTTPOptions(port=endpoint.port), False))
    model = {"model": tiny_model, "kv_cache_gb": 0.01, "threads": 1}
    settings = {"models": [model], "shutdown_grace_s": 0.1, "log_requests": False}
    handle = serve.run(build(settings), _local_testing_mode=True)
    endpoint.stop = lambda: handle.options(method_name="__del__").remote().result()
    yield endpoint
    endpoint.stop()


def test_only_the_admin_key_shows_the_series_of_tenants(router):
    router.http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 1}).raise_for_status()
    for authorization in ("", "Bearer key-of-ann", "Bearer wrong", "Bearer boss"):
        page = router.http.get("/metrics", headers={"authorization": authorization}).text
        assert "prefixserve_workers_ready{" in page and "prefixserve_keys_stale{" in page
        assert ("tenant=" in page) == (authorization == "Bearer boss")


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that reach a tokenizer. This must be set up before the router is."""
    seen = []
    ids = MarkedEncoder.ids

    def record(encoder, texts, *arguments):
        seen.extend(texts)
        return ids(encoder, texts, *arguments)

    monkeypatch.setattr(MarkedEncoder, "ids", record)
    return seen


def test_a_reset_also_empties_the_routers_cache_of_text(tokenized, router):
    def is_cached():
        tokenized.clear()
        router.http.post("/tokenize", json=long_chat).raise_for_status()
        return not any(content in text for text in tokenized)

    content = "word " * 1000
    long_chat = {"messages": [{"role": "user", "content": content}]}
    assert [is_cached(), is_cached()] == [False, True]
    router.http.post("/reset_prefix_cache", headers={"x-api-key": "boss"}).raise_for_status()
    assert not is_cached()


def test_streams_that_outlast_the_grace_end_with_their_protocols_error(router, monkeypatch):
    step, allowed = EngineLoop._step, threading.Event()

    last_step = 0

    def step_if_allowed(loop):
        """Each request gets a few tokens, and can then only end by the shutdown."""
        nonlocal last_step
        engine = loop._engine
        if engine.load().waiting:
            last_step = engine.stats.steps + 3
        if engine.stats.steps < last_step or engine.idle or allowed.wait(0.001):
            step(loop)
        else:
            loop._deliver_and_receive()

    monkeypatch.setattr(EngineLoop, "_step", step_if_allowed)
    bodies = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": HELLO}, **USUAL}
    long = {"stream": True, "ignore_eos": True, "speculative": False}
    with ExitStack() as stack:
        stack.callback(allowed.set)
        streams = {
            route: stack.enter_context(router.http.stream("POST", route, json=body | long))
            for route, body in bodies.items()
        }
        router.stop()
        events = {route: each.read().decode().split("\n\n")[:-1] for route, each in streams.items()}
    for route in (COMPLETIONS, CHAT):
        assert events[route].pop() == "data: [DONE]"
        assert events[route][-1].startswith('data: {"error":')
    assert events[RESPONSES][-1].startswith("event: response.failed")
    assert events[MESSAGES][-1].startswith("event: error")
    assert all("The server is shutting down" in each[-1] for each in events.values())
