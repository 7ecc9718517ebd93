"""A reset that reaches one router empties the text caches of all, or fails."""

import pytest

from prefixserve.router import cluster
from support.changing import SMALL
from support.fake_serve import fake_serve

MODELS = ("a", "b")
TENANTS = ("ann", "bob")


@pytest.fixture(scope="module")
def serve(tiny_model, no_calibration):
    models = [{"model": tiny_model, "served_model_name": name} | SMALL for name in MODELS]
    with fake_serve({"models": models}) as serve:
        yield serve


def tokenizers_of(router):
    return {model.name: model.frontend.tokenizer for model in router._follower.models}


def cached_text(router):
    """Return the pairs of a model and a tenant for which the router has cached some text."""
    return {
        (name, tenant)
        for name, tokenizer in tokenizers_of(router).items()
        for tenant, _, _ in tokenizer._turns._pieces
    }


def test_every_router_forgets_only_that_tenants_text_in_the_named_model(serve):
    for router in serve.routers:
        for tokenizer in tokenizers_of(router).values():
            for tenant in TENANTS:
                tokenizer.encode_prompt("word " * 1000, templated=True, tenant=tenant)

    reset = {"model": "a", "tenant": "ann"}
    response = serve.endpoints[0].http.post("/reset_prefix_cache", json=reset)

    assert len(response.raise_for_status().json()["workers"]) == 1
    for router in serve.routers:
        assert cached_text(router) == {("a", "bob"), ("b", "ann"), ("b", "bob")}


def test_a_router_that_does_not_answer_fails_the_reset(serve, monkeypatch):
    async def ask_only_the_first(method, *arguments):
        return [await getattr(serve.routers[0], method)(*arguments)]

    monkeypatch.setattr(cluster, "ask_peers", ask_only_the_first)
    response = serve.endpoints[0].http.post("/reset_prefix_cache")
    assert response.status_code == 503 and "router did not confirm" in response.text
