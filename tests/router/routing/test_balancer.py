from dataclasses import replace
from random import Random

import pytest

from prefixserve.router.routing.ledger import RoutingRequest
from prefixserve.workers.common.protocol.hashing import CacheIdentity
from prefixserve.workers.common.protocol.requests import Adapter, Media, Request, Stops
from support.routing import BLOCK, IDLE, blocks, load, make_balancer, queue, report, routing_request


def credit(balancer, text, worker="w"):
    return balancer.index.match(blocks(text))[worker].depth


class Spy:
    """A policy that remembers the load that it was shown."""

    def __call__(self, context):
        self.load = context.candidates[0].load
        return [0] * len(context.candidates)

    def look(self, balancer):
        balancer.release(balancer.reserve(routing_request("")))
        return self.load


def test_an_evicted_block_earns_no_credit():
    balancer = make_balancer({"w": "abc"})
    balancer.apply(report("w", removed=blocks("abc")[1:]))
    assert credit(balancer, "abc") == 1


def test_a_worker_is_chosen_only_once_its_snapshot_has_come():
    balancer = make_balancer({})
    balancer.add_worker("w")
    assert balancer.reserve(routing_request("a")) is None
    balancer.apply(report("w"))
    assert balancer.reserve(routing_request("a")).worker_id == "w"


@pytest.mark.parametrize("seed", range(5))
def test_the_index_is_exact_after_every_report(seed):
    rng, names = Random(seed), [bytes([n]) for n in range(12)]
    balancer, held = make_balancer({"w": ""}), set()
    for _ in range(200):
        flipped = set(rng.sample(names, 3))
        balancer.apply(report("w", flipped - held, flipped & held))
        held ^= flipped
        assert {name for name in names if balancer.index.match([name])["w"].depth} == held


def test_a_prompt_in_flight_counts_as_held_until_it_is_released():
    balancer = make_balancer({"w": ""})
    first, second = (
        balancer.reserve(routing_request("abc")),
        balancer.reserve(routing_request("abd")),
    )
    assert (first.cached_tokens, second.cached_tokens) == (0, 2 * BLOCK)
    balancer.release(first)
    balancer.release(first)
    assert (credit(balancer, "abc"), balancer.in_flight("w")) == (2, 1)
    balancer.release(second)
    assert (len(balancer.index), balancer.in_flight("w")) == (0, 0)


def test_a_reservation_counts_once_before_and_after_a_report_shows_it():
    spy = Spy()
    balancer = make_balancer({"w": ("a", queue(7000))}, spy)
    reservation = balancer.reserve(routing_request("ab"))
    both = 7000 + BLOCK + 100
    assert spy.look(balancer).prefill_tokens == both
    balancer.apply(report("w", load=queue(7000)))
    assert spy.look(balancer).prefill_tokens == both
    balancer.apply(
        report("w", load=queue(both, prefilling=frozenset({reservation.routing_request.id})))
    )
    assert spy.look(balancer).prefill_tokens == both
    balancer.apply(report("w"))
    assert spy.look(balancer) == IDLE


@pytest.mark.parametrize("ending", ["first_token", "release"])
def test_a_reservation_that_no_report_showed_leaves_no_load(ending):
    spy = Spy()
    balancer = make_balancer({"w": ""}, spy)
    getattr(balancer, ending)(balancer.reserve(routing_request("ab")))
    assert spy.look(balancer) == IDLE


def test_a_removed_worker_leaves_nothing_and_its_late_report_is_harmless():
    balancer = make_balancer({"w": "abc"})
    reservation = balancer.reserve(routing_request("xyz"))
    balancer.remove_worker("w")
    balancer.apply(report("w", blocks("q")))
    assert balancer.reserve(routing_request("a"), ["w"]) is None
    balancer.add_worker("w")
    balancer.first_token(reservation)
    balancer.release(reservation, 10)
    assert len(balancer.index) == 0


def test_only_an_allowed_worker_is_chosen():
    balancer = make_balancer({"warm": "abc", "cold": ("", load(waiting=50))})
    assert balancer.reserve(routing_request("abc"), ["cold"]).worker_id == "cold"
    assert balancer.reserve(routing_request("abc"), []) is None


@pytest.mark.parametrize(
    ("change", "cached_blocks"),
    [
        ({}, 2),  # the last token is always computed
        ({"prompt": [7] * (3 * BLOCK + 1)}, 3),
        ({"salt": "other"}, 0),
        ({"adapter": Adapter("lora", b"reloaded", "")}, 0),
        ({"media": (Media(b"dog", BLOCK, 8),)}, 1),
        ({"prompt_logprobs": True}, 0),
    ],
)
def test_the_prediction_follows_the_cache_identity(change, cached_blocks):
    identity = CacheIdentity("model", "bfloat16", BLOCK)
    extras = {"adapter": Adapter("lora", b"first", ""), "media": (Media(b"cat", BLOCK, 8),)}
    request = Request("id", [7] * (3 * BLOCK), Stops(5), **extras)
    balancer = make_balancer({"w": ""})
    balancer.apply(report("w", identity.prompt_hashes(request)))
    reservation = balancer.reserve(RoutingRequest.of(replace(request, **change), identity))
    assert reservation.cached_tokens == cached_blocks * BLOCK
