from collections import Counter
from dataclasses import astuple

import pytest

from prefixserve.configs.routing import RoutingSettings
from prefixserve.router.routing.policies import POLICIES, least_loaded, round_robin
from prefixserve.workers.common.protocol.events import Rates
from support.routing import RATES, decoding, load, make_balancer, queue, routing_request

LONG = "abcdefghijklmnop"
HALF_SPEED = Rates(*(2 * seconds for seconds in astuple(RATES)))
LORA = frozenset({b"lora"})

BETTER_AND_WORSE = {
    "a cached prefix": (LONG, ""),
    "a longer match": (LONG[:8], LONG[:4]),
    "a shorter wait": (("", queue(1000)), ("", queue(9000))),
    "a short wait for a cached prefix": ((LONG, queue(4000)), ""),
    "no wait, over a long one for a cached prefix": (
        "",
        (LONG, queue(100_000, prefilling=frozenset("abc"))),
    ),
    "a cached prefix behind one long prompt, which it passes": ((LONG, queue(100_000)), ""),
    "fewer decodes to stall": (("", decoding(2, 8000)), ("", decoding(16, 1000))),
    "less context to share steps with": (("", decoding(4, 1000)), ("", decoding(4, 50_000))),
    "a faster worker, even with a short wait": (("", queue(2000)), ("", load(rates=HALF_SPEED))),
    "a cached prefix on a slower worker": ((LONG[:6], load(rates=HALF_SPEED)), ""),
    "a pool with room": (
        ("", decoding(4, 4000, blocks_used=32, blocks_total=100)),
        ("", decoding(3, 4000, blocks_used=24, blocks_total=25)),
    ),
    "a free sequence slot, over a cached prefix": (
        ("", decoding(4, 1000, max_sequences=8)),
        (LONG[:1], decoding(4, 1000, max_sequences=4)),
    ),
    "a resident adapter": (("", decoding(1, 100, adapters=LORA)), ""),
}


@pytest.mark.parametrize("reason", BETTER_AND_WORSE)
def test_the_default_policy_prefers(reason):
    better, worse = BETTER_AND_WORSE[reason]
    request = routing_request(LONG, adapter=b"lora" if "adapter" in reason else None)
    for seed in range(6):
        balancer = make_balancer({"worse": worse, "better": better}, seed=seed)
        assert balancer.reserve(request).worker_id == "better"


def test_a_burst_of_unrelated_prompts_splits_evenly():
    balancer = make_balancer(dict.fromkeys("wxyz", ""))
    chosen = Counter(
        balancer.reserve(routing_request(chr(65 + n) * 4)).worker_id for n in range(40)
    )
    assert chosen == dict.fromkeys("wxyz", 10)


def test_a_burst_splits_by_the_speed_of_the_workers():
    balancer = make_balancer({"fast": "", "slow": ("", load(rates=HALF_SPEED))})
    chosen = Counter(
        balancer.reserve(routing_request(chr(65 + n) * 4)).worker_id for n in range(60)
    )
    assert 38 <= chosen["fast"] <= 44


@pytest.mark.parametrize("held", ["", LONG])
def test_a_burst_with_one_prefix_spreads(held):
    balancer = make_balancer({"w": held, "x": "", "y": "", "z": ""})
    chosen = Counter(
        balancer.reserve(routing_request(LONG + chr(65 + n))).worker_id for n in range(64)
    )
    assert len(chosen) == 4 and min(chosen.values()) >= 8


def test_a_few_requests_with_one_prefix_compute_it_once():
    balancer = make_balancer(dict.fromkeys("wxyz", ""))
    assert (
        len({balancer.reserve(routing_request(LONG + letter)).worker_id for letter in "ABC"}) == 1
    )


def test_a_prefix_that_stays_popular_is_copied_even_if_few_use_it_at_once():
    balancer = make_balancer({"busy": (LONG, decoding(2, 8300)), "idle": ""})
    chosen = []
    for n in range(60):
        reservation = balancer.reserve(routing_request(LONG + chr(65 + n)))
        balancer.release(reservation)
        chosen.append(reservation.worker_id)
    assert chosen[0] == "busy" and chosen[-1] == "idle"


def test_two_routers_that_have_not_heard_of_each_others_reservations_choose_different_workers():
    workers = {name: ("", decoding(1 + at, 1000)) for at, name in enumerate("wxyz")}
    chosen = []
    for rank in range(2):
        balancer = make_balancer(workers)
        balancer.set_rank(rank, 2)
        chosen += [balancer.reserve(routing_request(letter * 16)).worker_id for letter in "AB"]
    assert sorted(chosen) == list("wxyz")


def test_round_robin_takes_turns_whatever_is_cached():
    balancer = make_balancer({"x": LONG, "y": "", "z": ""}, round_robin)
    chosen = [balancer.reserve(routing_request(LONG)).worker_id for _ in range(9)]
    assert sorted(chosen[:3]) == list("xyz") and chosen == chosen[:3] * 3


def test_least_loaded_counts_every_routers_requests():
    balancer = make_balancer({"x": (LONG, load(running=2, waiting=1)), "y": ""}, least_loaded)
    assert [balancer.reserve(routing_request(LONG)).worker_id for _ in range(3)] == ["y"] * 3


def test_every_policy_can_be_configured():
    assert set(RoutingSettings.model_json_schema()["properties"]["policy"]["enum"]) == set(POLICIES)
