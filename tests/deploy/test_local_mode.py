"""The application in Serve's local testing mode, where a test can reach into the engine."""

import threading
from itertools import count

import openai
import pytest
import ray
from ray import serve
from ray.serve.config import HTTPOptions

from prefixserve.deploy.app import build
from prefixserve.router import cluster
from prefixserve.workers.runner.runner import ModelRunner
from support.cluster import Endpoint, free_port, wait_for


@pytest.fixture(scope="module")
def local(tiny_model):
    endpoint = Endpoint(free_port())
    model = {"model": tiny_model, "served_model_name": "tiny", "kv_cache_gb": 0.002, "threads": 1}
    settings = {"models": [model], "failover": {"stall_timeout_s": 1, "worker_wait_s": 0.2}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "http_options", lambda: (HTTPOptions(port=endpoint.port), False))
        endpoint.handle = serve.run(build(settings), _local_testing_mode=True)
    yield endpoint
    endpoint.handle.options(method_name="__del__").remote().result()


def complete(local, prompt="Once upon a time there was", **options):
    options = {"max_tokens": 12, "seed": 1, "extra_body": {"ignore_eos": True}} | options
    return local.client.completions.create(model="tiny", prompt=prompt, **options)


def test_the_metrics_exist_at_zero_from_the_start(local):
    gauges = ["requests_running", "requests_waiting", "kv_blocks_used"]
    counters = "prompt_tokens cached_tokens predicted_cached_tokens generation_tokens draft_tokens"
    counters += " draft_tokens_accepted preemptions kv_evictions failovers requests"
    histograms = "time_to_first_token time_per_output_token queue_wait request_duration"
    names = gauges + [f"{name}_total" for name in counters.split()] + ["batch_size_count"]
    names += [f"{name}_seconds_count" for name in histograms.split()]
    assert {name: local.metric(name) for name in names} == dict.fromkeys(names, 0)


def test_it_serves_without_a_ray_cluster(local):
    assert local.handle.ready.remote().result()
    streamed = "".join(chunk.choices[0].text for chunk in complete(local, stream=True))
    assert streamed == complete(local).choices[0].text
    assert not ray.is_initialized()


def test_what_preempted_requests_recompute_is_not_counted_as_a_hit(local):
    names = ("cached_tokens_total", "prompt_tokens_total", "generation_tokens_total")
    before = [local.metric(name) for name in names]
    usage = complete(local, [[n] * 100 for n in range(10, 18)], max_tokens=300).usage
    assert local.metric("preemptions_total") > 0
    growth = [local.metric(name) - then for name, then in zip(names, before, strict=True)]
    assert growth == [0, usage.prompt_tokens, usage.completion_tokens] == [0, 800, 2400]


def test_a_refused_request_is_counted_once(local):
    before = local.metric("requests_refused_total") + local.metric("requests_total")
    with pytest.raises(openai.BadRequestError):
        complete(local, max_tokens=10**6)
    assert local.metric("requests_refused_total") + local.metric("requests_total") == before + 1


def test_readiness_fails_while_the_engine_loop_is_frozen(local, monkeypatch):
    thaw, submit = threading.Event(), ModelRunner.submit
    monkeypatch.setattr(ModelRunner, "submit", lambda *args: thaw.wait() and submit(*args))
    with pytest.raises(openai.APIStatusError) as raised:
        complete(local)
    assert raised.value.status_code == 503
    assert not local.is_ready()
    assert local.http.get("/health").status_code == 200
    thaw.set()
    wait_for(local.is_ready)
    assert complete(local).usage.completion_tokens == 12


def test_an_engine_that_dies_mid_stream_gives_an_error_event(local, monkeypatch):
    submit, steps = ModelRunner.submit, count()
    monkeypatch.setattr(ModelRunner, "submit", lambda *a: submit(*a) if next(steps) < 5 else 1 / 0)
    stream = complete(local, max_tokens=900, stream=True)
    next(stream)
    with pytest.raises(openai.APIError, match="No worker"):
        list(stream)
    assert not local.is_ready()
