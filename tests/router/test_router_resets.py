"""A reset that reaches one router empties the text caches of all, or fails."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from prefixserve.router import replica
from prefixserve.router.table.live import LiveGenerator
from prefixserve.workers.common.protocol.errors import Unavailable


class Router(replica.RouterReplica):
    """It has nothing of what a start would build, and so nothing to stop."""

    def __init__(self):
        pass

    __del__ = __init__


def model_of(name):
    model = Mock(LiveGenerator, entry=SimpleNamespace(names=[name]), frontend=AsyncMock())
    model.reset_cache.return_value = [name]
    return model


def router_of(routers):
    router = Router()
    router._settings = SimpleNamespace(routers=routers)
    router._follower = SimpleNamespace(models=[model_of(name) for name in "ab"])
    return router


def test_a_lone_router_forgets_the_tenants_text_in_the_model_that_was_named():
    router = router_of(1)
    assert asyncio.run(router.reset_cache("a", "ann")) == ["a"]
    router._follower.models[0].frontend.forget.assert_awaited_once_with("ann")
    router._follower.models[1].frontend.forget.assert_not_awaited()


def test_every_router_forgets_and_one_that_does_not_answer_fails_the_reset(monkeypatch):
    first, second = answering = [router_of(2), router_of(2)]

    async def ask_peers(method, *arguments):
        return [await getattr(each, method)(*arguments) for each in answering]

    monkeypatch.setattr(replica.cluster, "ask_peers", ask_peers)
    monkeypatch.setattr(replica.RouterReplica, "_has_peers", True)
    asyncio.run(first.reset_cache("a", "ann"))
    for router in (first, second):
        router._follower.models[0].frontend.forget.assert_awaited_once()

    answering.remove(second)
    with pytest.raises(Unavailable, match="router did not confirm"):
        asyncio.run(first.reset_cache("a", "ann"))
