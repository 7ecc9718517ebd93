"""Ids, the log and traces, through the real API and dispatcher over engines stepped by hand."""

import asyncio
import json
import logging
import re
from contextlib import asynccontextmanager
from importlib.metadata import version
from itertools import pairwise

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from prefixserve.configs.access import API_KEYS_VARIABLE
from prefixserve.configs.api import ApiSettings
from prefixserve.router.api.app import create_app
from prefixserve.router.api.server.tracing import Tracer
from prefixserve.router.dispatch.telemetry.page import MetricsPage
from prefixserve.router.frontend.encoders import Embedder
from prefixserve.router.log_context import request_log
from support.api_server import ApiServer, FixedOperations, generating_model
from support.encoders import save_tiny_encoder, start_worker
from support.fake_fleet import FakeFleet, until
from support.otlp import Receiver, attributes

PROMPT = {"prompt": [1, 2, 3], "max_tokens": 4}
TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    worker = start_worker(save_tiny_encoder(tmp_path_factory.mktemp("embedder")))
    return Embedder("embedder", worker.encode, aliases=("alias",))


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, request_log.name)
    return lambda: [json.loads(r.message) for r in caplog.records if r.name == request_log.name]


@asynccontextmanager
async def serving(tiny_model, tracer=None):
    async with FakeFleet() as fleet:
        models = [generating_model(tiny_model, fleet.router)]
        app = create_app(ApiSettings(), models, FixedOperations(), tracer=tracer)
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://a"
        ) as http:
            yield fleet, http


async def step(fleet, jobs, times):
    await until(lambda: sum(len(engine.jobs) for engine in fleet.engines.values()) == jobs)
    busy = [name for name, engine in fleet.engines.items() if engine.jobs]
    for name in busy:
        fleet.engines[name].step(times)
    return busy


def test_two_requests_with_one_id_stay_apart(tiny_model, lines):
    async def run():
        async with serving(tiny_model) as (fleet, http):
            posts = [
                http.post("/v1/completions", json=PROMPT, headers={"x-request-id": "same"}),
                http.post("/v1/completions", json=PROMPT | {"prompt": [4], "request_id": "same"}),
            ]
            return (await asyncio.gather(*posts, step(fleet, 2, 4)))[:2]

    responses = asyncio.run(run())
    assert [each.headers["x-request-id"] for each in responses] == ["same", "same"]
    assert [each.json()["usage"]["prompt_tokens"] for each in responses] == [3, 1]
    assert [(line["request_id"], line["outcome"]) for line in lines()] == [("same", "length")] * 2
    assert len({line["id"] for line in lines()}) == 2


@pytest.mark.parametrize("prompts", [1, 3])
@pytest.mark.parametrize("stream", [True, False])
def test_an_abandoned_request_is_logged_once_for_each_prompt(tiny_model, lines, stream, prompts):
    async def run():
        async with FakeFleet(workers=1) as fleet:
            models = [generating_model(tiny_model, fleet.router)]
            app, inbox = create_app(ApiSettings(), models, FixedOperations()), asyncio.Queue()
            body = PROMPT | {"prompt": [[1, 2, 3]] * prompts, "stream": stream}
            inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
            scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
            answering = asyncio.create_task(
                app(scope | {"query_string": b""}, inbox.get, asyncio.Queue().put)
            )
            await step(fleet, prompts, 1)
            await until(lambda: fleet.count("generation_tokens_total") == prompts)
            inbox.put_nowait({"type": "http.disconnect"})
            await answering
            await until(fleet.is_idle)

    asyncio.run(run())
    assert [line["outcome"] for line in lines()] == ["cancelled"] * prompts


def test_embeddings_and_refusals_are_logged_by_tenant_and_probes_are_not(
    embedder, lines, monkeypatch
):
    monkeypatch.setenv(API_KEYS_VARIABLE, "secret")
    key = {"authorization": "Bearer secret"}
    with ApiServer(embedder) as server:
        responses = [
            server.http.post("/v1/embeddings", json={"input": "hi", "model": "alias"}, headers=key),
            server.http.post("/v1/embeddings", content="{", headers=key),
            server.http.post("/v1/embeddings", json={"input": "hi"}),
            server.http.get("/nowhere"),
        ]
        assert server.http.get("/health").headers["x-request-id"]
        assert "embedder" not in server.http.get("/").text
    logged = {line["request_id"]: line for line in lines()}
    assert len(logged) == 5 and "secret" not in str(logged)
    answered, *refused = (logged[each.headers["x-request-id"]] for each in responses)
    assert (answered["route"], answered["model"]) == ("POST /v1/embeddings", "embedder")
    assert answered["prompt_tokens"] == responses[0].json()["usage"]["prompt_tokens"]
    assert answered["outcome"] == "ok" and answered["tenant"] == refused[0]["tenant"] is not None
    assert [line["status"] for line in refused] == [400, 401, 404]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_spans_join_the_callers_trace_across_a_failover(tiny_model, protocol):
    async def run(tracer):
        async with serving(tiny_model, tracer) as (fleet, http):
            headers = {"traceparent": f"00-{TRACE}-{CALLER}-01", "x-request-id": "mine"}
            post = asyncio.create_task(http.post("/v1/completions", json=PROMPT, headers=headers))
            [first] = await step(fleet, 1, 1)
            [state] = fleet.router.fleet.workers[first].requests.values()
            await until(lambda: state.transcript.tokens)
            await fleet.kill(first)
            fleet.engines[first].jobs.clear()
            [second] = await step(fleet, 1, 3)
            await post
            await http.get("/v1/models", headers={"traceparent": f"00-{TRACE}-{CALLER}-00"})
            return first, second

    with Receiver() as receiver:
        tracer = Tracer(receiver.urls[protocol])
        first, second = asyncio.run(run(tracer))
        tracer.close()
    *phases, root = receiver.spans
    assert {span.trace_id.hex() for span in receiver.spans} == {TRACE}
    assert (root.name, root.parent_span_id.hex()) == ("POST /v1/completions", CALLER)
    assert attributes(root)["gen_ai.request.id"] == "mine"
    assert attributes(root)["gen_ai.usage.output_tokens"] == 4
    assert all(span.parent_span_id == root.span_id for span in phases)
    assert [(span.name, attributes(span)["prefixserve.worker"]) for span in phases] == [
        *((name, first) for name in ("routing", "queue", "prefill", "decode")),
        *((name, second) for name in ("failover", "queue", "prefill", "decode")),
    ]
    times = [t for span in phases for t in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert all(
        a <= b for a, b in pairwise([root.start_time_unix_nano, *times, root.end_time_unix_nano])
    )


def test_vllms_metric_names_are_there_only_when_asked_for(tiny_model):
    async def run():
        async with serving(tiny_model) as (fleet, http):
            await asyncio.gather(http.post("/v1/completions", json=PROMPT), step(fleet, 1, 4))
            sources = {"fake": fleet.router.connections()}, {"0": list(fleet.registry.collect())}
            return [MetricsPage(*sources, wanted).render().decode() for wanted in (False, True)]

    without, page = asyncio.run(run())
    assert "vllm" not in without
    values = {
        (s.name, s.labels.get("finished_reason")): s.value
        for family in text_string_to_metric_families(page)
        for s in family.samples
        if (s.labels.get("model_name"), s.labels.get("engine")) == ("fake", "0")
    }
    assert values["vllm:prompt_tokens_total", None] == 3
    assert values["vllm:generation_tokens_total", None] == 4
    assert values["vllm:request_success_total", "length"] == 1
    assert values["vllm:time_to_first_token_seconds_count", None] == 1
    assert values["vllm:num_requests_waiting", None] == 0
    assert 0 <= values["vllm:kv_cache_usage_perc", None] < 1
    assert 'block_size="16"' in page and 'num_gpu_blocks="8192"' in page


def test_the_small_routes_answer_and_the_reference_needs_no_other_host(embedder):
    with ApiServer(embedder) as server:
        assert server.http.get("/version").json() == {"version": version("prefixserve")}
        assert [server.http.request(m, "/ping").status_code for m in ("GET", "POST")] == [200] * 2
        home = server.http.get("/").text
        assert "embedder, alias" in home and f"{server.url}/v1\n" in home
        page = server.http.get("/docs").text
        links = re.findall(r"""(?:href=|src=|url: )["']([^"']+)""", page)
        assert len(links) == 4 and "//" not in "".join(links)
        assert all(server.http.get(link).status_code == 200 for link in links)
