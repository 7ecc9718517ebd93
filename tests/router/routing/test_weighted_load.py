"""A tenant's view of a queue that others have filled."""

from collections import Counter
from random import Random

import pytest

from prefixserve.router.routing.balancer import Balancer
from prefixserve.router.routing.ledger import RoutingRequest
from prefixserve.router.routing.policies import predicted_time
from prefixserve.workers.common.protocol.events import Backlog, Report
from prefixserve.workers.common.protocol.requests import Tenant
from prefixserve.workers.common.protocol.worker_info import Capacity
from support.engines import make_request
from support.fake_runner import SIZE, FixedCosts, fake_engine
from support.routing import make_balancer, queue, routing_request

LOUD, QUIET = Tenant("loud"), Tenant("quiet")


def flooded(prompts, weight=1):
    backlogs = {"loud": Backlog(weight, prompts, 2000 * prompts)}
    return queue(2000 * prompts, backlogs=backlogs, prefilling=frozenset(map(str, range(prompts))))


def choice(tenant, load):
    balancer = make_balancer({"warm": ("abcd", load), "cold": ""})
    return balancer.reserve(routing_request("abcd", tenant=tenant)).worker_id


def test_a_flood_drives_its_own_tenant_from_its_cache_and_no_other():
    assert [choice(each, flooded(20)) for each in (LOUD, QUIET)] == ["cold", "warm"]


def test_a_far_heavier_tenants_queue_counts():
    assert choice(QUIET, flooded(20, weight=100)) == "cold"


def test_requests_count_for_their_tenant_before_the_worker_reports_them():
    balancer = make_balancer({"warm": "abcd", "cold": ""})
    for at in range(20):
        balancer.reserve(routing_request(f"{at:04}"[::-1], tenant=LOUD), ["warm"])
    chosen = [
        balancer.reserve(routing_request("abcd", tenant=each)).worker_id for each in (QUIET, LOUD)
    ]
    assert chosen == ["warm", "cold"]


def test_weights_hold_across_a_fleet_where_each_tenants_cache_starts_on_its_own_worker():
    rng, heavy = Random(0), Tenant("heavy", 3)
    balancer, reservations, served, cached = Balancer(predicted_time, 4, rng), {}, Counter(), []
    capacity = Capacity(999, 64, 64, 999, 4)
    engines = {name: fake_engine(capacity, costs=FixedCosts(0.5, 1.0)) for name in "ab"}

    def send(tenant, allowed=None):
        prompt = [1] * 96 + rng.choices(range(SIZE), k=16)
        request = make_request(prompt, 1, tenant=tenant, salt=tenant.id)
        reservation = balancer.reserve(
            RoutingRequest.of(request, engines["a"].worker_info.identity), allowed
        )
        reservations[request.id], engine = reservation, engines[reservation.worker_id]
        engine.add(engine.prepare(request))

    def step():
        for name, engine in engines.items():
            outputs = engine.step()
            balancer.apply(Report(name, engine.scheduler.pool.drain_events(), engine.load()))
            for output in outputs:
                balancer.release(reservation := reservations.pop(output.request_id), 1)
                served[reservation.routing_request.tenant] += 1
                cached.append(output.prefill.cached_tokens)
                send(reservation.routing_request.tenant)

    for name in engines:
        balancer.add_worker(name)
    step()
    for _ in range(32):
        send(LOUD, ["a"])
        send(heavy, ["b"])
    for at in range(120):
        if at == 40:
            served.clear()
        step()
    assert served[heavy] / served[LOUD] == pytest.approx(3, rel=0.1)
    assert sum(each < 96 for each in cached) == 4, "each prefix is computed once on each worker"
