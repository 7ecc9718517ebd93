"""A router predicts reuse exactly where a worker has it."""

from dataclasses import replace
from random import Random

import pytest

from prefixserve.configs.routing import RoutingSettings
from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.ledger import RoutingRequest
from prefixserve.router.routing.policies import POLICIES
from prefixserve.workers.common.protocol.events import CacheEvents, Load, Rates, Report
from prefixserve.workers.common.protocol.hashing import CacheIdentity
from prefixserve.workers.common.protocol.requests import Adapter, Media, Request, Stops

IDENTITY = CacheIdentity("model", "float32", 16)
IDLE = Load(0, 0, 0, 0, 0, 0, 0, 1000, Rates(1e-2, 1e-3, 1e-7, 1e-6))
SEEN = Request(
    "seen",
    list(range(96)),
    Stops(8),
    salt="salt",
    adapter=Adapter("name", b"weights", "path"),
    media=(Media(b"cat", 20, 30),),
)


def balancer_of(workers, seed=0):
    """`workers` gives each one's blocks and load."""
    balancer = Balancer(POLICIES[RoutingSettings().policy], 16, Random(seed))
    for name, (blocks, load) in workers.items():
        balancer.add_worker(name)
        balancer.apply(Report(name, CacheEvents(tuple(blocks)), load))
    return balancer


@pytest.mark.parametrize(
    ("changes", "cached_tokens"),
    [
        ({}, 80),
        ({"prompt": list(range(97))}, 96),
        ({"adapter": None}, 0),
        ({"adapter": Adapter("other", b"other weights", "other path")}, 0),
        ({"adapter": replace(SEEN.adapter, digest=b"reloaded")}, 0),
        ({"salt": "another"}, 0),
        ({"media": (Media(b"dog", 20, 30),)}, 16),
        ({"media": (*SEEN.media, Media(b"dog", 70, 10))}, 64),
    ],
)
def test_the_same_tokens_are_credited_only_under_the_same_identity(changes, cached_tokens):
    balancer = balancer_of({"holder": (IDENTITY.prompt_hashes(SEEN), IDLE)})
    reservation = balancer.reserve(RoutingRequest.of(replace(SEEN, **changes), IDENTITY))
    assert reservation.cached_tokens == cached_tokens


@pytest.mark.parametrize("seed", range(5))
def test_among_equals_the_worker_with_the_adapter_resident_is_chosen(seed):
    loads = {name: replace(IDLE, adapters=frozenset([name])) for name in (b"a", b"weights", b"b")}
    balancer = balancer_of({name.decode(): ((), load) for name, load in loads.items()}, seed)
    assert balancer.reserve(RoutingRequest.of(SEEN, IDENTITY)).worker_id == "weights"
