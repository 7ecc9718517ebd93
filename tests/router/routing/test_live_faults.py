"""Cases from live servers, at the rates that a small model has on one core."""

from dataclasses import astuple, replace
from random import Random

import pytest

from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.ledger import RoutingRequest
from prefixserve.router.routing.policies import predicted_time
from prefixserve.workers.common.protocol.events import Rates
from support.routing import load, report

CPU = Rates(step_s=9e-3, token_s=1e-3, pair_s=5e-7, context_s=2.5e-6)


def slowed(times):
    return Rates(*(times * seconds for seconds in astuple(CPU)))


def prompt(name, tokens, prefix=(), **fields):
    own = [f"{name}/{at}".encode() for at in range(len(prefix), tokens // 16)]
    return RoutingRequest(name, [*prefix, *own], tokens, **fields)


def pair(other_rates=CPU, held=(), learning=False):
    balancer = Balancer(predicted_time, 16, Random(0), learning=learning)
    for name, rates, stored in (("first", CPU, held), ("other", other_rates, ())):
        balancer.add_worker(name)
        balancer.apply(report(name, stored, load=load(rates=rates, step_tokens=512)))
    return balancer


@pytest.mark.parametrize("rates", [replace(CPU, pair_s=2 * CPU.pair_s), slowed(4)])
def test_two_long_prompts_use_both_workers_though_the_idle_one_last_looked_slow(rates):
    balancer = pair(rates)
    assert [balancer.reserve(prompt(name, 6000)).worker_id for name in "ab"] == ["first", "other"]


def test_a_burst_on_one_cached_prefix_is_split_about_evenly():
    prefix = prompt("shared", 256).hashes
    balancer = pair(held=prefix)
    chosen = [balancer.reserve(prompt(str(n), 270, prefix)).worker_id for n in range(32)]
    assert 16 <= chosen.count("first") <= 18


def test_a_start_up_calibration_counts_only_once_traffic_has_corrected_it():
    prefix = prompt("shared", 256).hashes
    balancer = pair(slowed(3), held=prefix, learning=True)

    def burst():
        reservations = [balancer.reserve(prompt(str(n), 270, prefix)) for n in range(32)]
        for reservation in reservations:
            balancer.release(reservation)
        return sum(reservation.worker_id == "first" for reservation in reservations)

    assert 16 <= burst() <= 18
    for times in (3.1, 2.9, 3):
        balancer.apply(report("other", load=load(rates=slowed(times), step_tokens=512)))
    assert burst() >= 24


def test_a_worker_that_stays_slow_is_tried_ever_more_rarely():
    balancer, tried = pair(slowed(10)), []
    for turn in range(300):
        reservation = balancer.reserve(prompt(str(turn), 200))
        balancer.release(reservation)
        tried += [turn] * (reservation.worker_id == "other")
    assert 2 <= len(tried) <= 5
