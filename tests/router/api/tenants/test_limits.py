"""A tenant's limits and usage, through the official clients."""

import json
from contextlib import closing
from http.client import HTTPConnection

import anthropic
import numpy as np
import openai
import pytest
import yaml
from prometheus_client import CollectorRegistry, generate_latest

from prefixserve.configs.access import AccessSettings
from prefixserve.configs.tenants import TenantLimits
from prefixserve.router.api.tenants import keyring
from prefixserve.router.api.tenants.quotas import Quota, RequestUsage
from prefixserve.router.api.tenants.registry import Tenants
from prefixserve.router.frontend.encoders import Embedder
from prefixserve.workers.common.protocol.encoding import Encoded
from prefixserve.workers.common.protocol.errors import Overloaded
from prefixserve.workers.common.protocol.requests import Tenant
from support.api_server import ApiServer, generating_model, wait_until
from support.replies import CHAT, COMPLETIONS, HELLO, refusal
from support.scripted import HANG


@pytest.fixture
def listing(tmp_path):
    def write(keys=("key-a", "key-b"), **terms):
        tenants = [{"name": "ann", "keys": list(keys)} | terms, {"name": "bob", "keys": "key-c"}]
        (tmp_path / "tenants.yaml").write_text(yaml.safe_dump({"tenants": tenants}))
        return {"tenants_file": str(tmp_path / "tenants.yaml")}

    return write


@pytest.fixture
def model(tiny_model, script):
    return generating_model(tiny_model, script)


def ask(server, key, route=COMPLETIONS, tokens=10, **body):
    body = body or {"prompt": [5] * tokens}
    return server.http.post(route, json=body, headers={"x-api-key": key})


def count(server, name, **labels):
    registry = CollectorRegistry()
    registry.register(server.tenants)
    assert b"key-" not in generate_latest(registry)
    return registry.get_sample_value(f"prefixserve_tenant_{name}", {"tenant": "ann"} | labels)


def test_a_tenants_keys_share_its_requests_on_every_protocol(model, listing):
    with ApiServer(model, access=listing(requests_per_minute=2)) as server:
        chat = server.client.with_options(api_key="key-a").chat.completions
        headers = chat.with_raw_response.create(model="tiny", messages=HELLO).headers
        assert {k: v for k, v in headers.items() if "ratelimit" in k and "reset" not in k} == {
            "x-ratelimit-limit-requests": "2",
            "x-ratelimit-remaining-requests": "1",
        }
        streamed = ask(server, "key-b", "/v1/responses", input="Hello", stream=True)
        assert streamed.headers["x-ratelimit-remaining-requests"] == "0"
        with pytest.raises(openai.RateLimitError, match="requests_per_minute 2") as raised:
            chat.create(model="tiny", messages=HELLO)
        assert 1 < int(raised.value.response.headers["retry-after"]) <= 30
        http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        with (
            anthropic.Anthropic(
                base_url=server.url, api_key="key-b", max_retries=0, http_client=http
            ) as client,
            pytest.raises(anthropic.RateLimitError),
        ):
            client.messages.create(model="tiny", messages=HELLO, max_tokens=5)
        assert server.client.with_options(api_key="key-a").models.list().data
        other = ask(server, "key-c")
        assert other.status_code == 200 and "x-ratelimit-limit-requests" not in other.headers
        assert count(server, "requests_total", status="200") == 2
        assert count(server, "requests_limited_total", limit="requests_per_minute") == 2


def test_tokens_of_prompts_answers_and_encoders_count_unless_refused(model, script, listing):
    async def encode(request):
        return Encoded(np.zeros((1, 2), np.float32), tokens=7)

    with ApiServer(model, Embedder("e", encode), access=listing(tokens_per_minute=100)) as server:
        server.tenants._quotas["ann"] = Quota(clock=lambda: 0.0)
        script.refusal = Overloaded("Full.")
        assert ask(server, "key-a", tokens=90).headers["x-ratelimit-remaining-tokens"] == "100"
        script.refusal = None
        assert ask(server, "key-a", tokens=50).headers["x-ratelimit-remaining-tokens"] == "48"
        embedded = ask(server, "key-b", "/v1/embeddings", input="x")
        assert embedded.headers["x-ratelimit-remaining-tokens"] == "41"
        assert embedded.headers["x-ratelimit-reset-tokens"] == "35.4s"
        refused = ask(server, "key-a", tokens=46)
        assert "tokens_per_minute 100" in refusal(refused, 429).message
        assert refused.headers["retry-after-ms"] == "3000" and len(script.requests) == 1
        usage = [count(server, f"{each}_tokens_total") for each in ("prompt", "generation")]
        assert usage == [57, 2]


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_holds_its_place_until_it_ends_in_any_way(model, script, listing, stream):
    with ApiServer(model, access=listing(max_concurrent_requests=1)) as server:
        script.script = ["one", HANG]
        with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
            body = json.dumps({"prompt": "x", "stream": stream})
            connection.request("POST", COMPLETIONS, body, {"x-api-key": "key-a"})
            wait_until(lambda: count(server, "generation_tokens_total") == 1)
            script.script = ["one"]
            assert "max_concurrent_requests 1" in refusal(ask(server, "key-b"), 429).message
            assert ask(server, "key-c").status_code == 200
        wait_until(lambda: count(server, "requests_running") == 0)
        statuses = [ask(server, "key-a", prompt=each).status_code for each in ("x", {}, "x")]
        assert statuses == [200, 400, 200]
        assert count(server, "requests_total", status="499") == 1


@pytest.mark.parametrize("share_cache", [False, True])
def test_rotating_a_key_keeps_the_cache_and_the_usage(
    model, script, listing, monkeypatch, share_cache
):
    monkeypatch.setattr(keyring, "POLL_S", 0.01)
    with ApiServer(model, access=listing(["key-a"]) | {"share_cache": share_cache}) as server:
        ask(server, "key-a")
        listing(["key-new"], weight=3)
        wait_until(lambda: ask(server, "key-new").status_code == 200)
        refusal(ask(server, "key-a"), 401)
        ask(server, "key-c")
        assert count(server, "prompt_tokens_total") == 20
    old, new, other = script.requests
    assert old.salt == new.salt and (old.salt == other.salt) == share_cache
    assert [old.tenant, new.tenant, other.tenant] == [
        Tenant("ann"),
        Tenant("ann", 3),
        Tenant("bob"),
    ]


def test_priority_reaches_the_worker_from_every_protocol(model, script, listing):
    bodies = {
        COMPLETIONS: {"prompt": "x"},
        CHAT: {"messages": HELLO},
        "/v1/responses": {"input": "x"},
        "/v1/messages": {"messages": HELLO, "max_tokens": 5},
    }
    with ApiServer(model, access=listing()) as server:
        for at, (route, body) in enumerate(bodies.items()):
            ask(server, "key-a", route, priority=at - 5, **body)
    assert [request.priority for request in script.requests] == [-5, -4, -3, -2]


def test_a_prompt_above_the_allowance_needs_a_full_bucket_and_is_paid_off():
    now = 0.0
    quota = Quota(lambda: now)
    quota.set_limits(TenantLimits(tokens_per_minute=60))
    usage = RequestUsage(quota)
    usage.reserve(150)
    assert usage.headers()["x-ratelimit-reset-tokens"] == "2m30s"
    now = 90.5
    with pytest.raises(Overloaded, match=r"in 0\.5s"):
        RequestUsage(quota).admit()
    now = 91.0
    RequestUsage(quota).admit()


def test_routers_charge_each_others_requests(listing):
    settings = AccessSettings(**listing(requests_per_minute=3, max_concurrent_requests=2))
    routers = [Tenants(settings), Tenants(settings)]

    def share():
        tallies = [router.tallies() for router in routers]
        for router in routers:
            router.absorb(tallies)

    def admit(router):
        usage = router.new_request_usage(router.keyring.keys.owners[keyring.digest(b"key-a")])
        usage.admit()
        return usage

    share()
    usages = [admit(routers[0]), admit(routers[0])]
    share()
    with pytest.raises(Overloaded, match="max_concurrent_requests"):
        admit(routers[1])
    for usage in usages:
        usage.close(200)
    share()
    admit(routers[1]).close(200)
    share()
    for router in routers:
        with pytest.raises(Overloaded, match="requests_per_minute"):
            admit(router)


def test_an_encoder_learns_whose_request_it_runs(listing):
    seen = []

    async def encode(request):
        seen.append(request.tenant)
        return Encoded(np.ones((2, 2), np.float32), 1, token_ids=[[5]])

    with ApiServer(Embedder("e", encode), access=listing(weight=3)) as server:
        assert ask(server, "key-a", "/v1/embeddings", input=["a", "b"]).is_success
        assert ask(server, "key-c", "/score", text_1="a", text_2="b").is_success
        assert ask(server, "key-b", "/tokenize", prompt="a").is_success
    assert seen == [Tenant("ann", 3), Tenant("bob"), Tenant("ann", 3)]
