"""A tenant's view of a queue that others have filled."""

from prefixserve.workers.protocol.events import Backlog
from prefixserve.workers.protocol.requests import Tenant
from support.routing import demand, make_balancer, queue

LOUD, QUIET = Tenant("loud"), Tenant("quiet")


def flooded(prompts, weight=1):
    backlogs = {"loud": Backlog(weight, prompts, 2000 * prompts)}
    return queue(2000 * prompts, backlogs=backlogs, prefilling=frozenset(map(str, range(prompts))))


def choice(tenant, load):
    balancer = make_balancer({"warm": ("abcd", load), "cold": ""})
    return balancer.book(demand("abcd", tenant=tenant)).worker_id


def test_a_flood_drives_its_own_tenant_from_its_cache_and_no_other():
    assert [choice(each, flooded(20)) for each in (LOUD, QUIET)] == ["cold", "warm"]


def test_a_far_heavier_tenants_queue_counts():
    assert choice(QUIET, flooded(20, weight=100)) == "cold"


def test_requests_count_for_their_tenant_before_the_worker_reports_them():
    balancer = make_balancer({"warm": "abcd", "cold": ""})
    for at in range(20):
        balancer.book(demand(f"{at:04}"[::-1], tenant=LOUD), ["warm"])
    chosen = [balancer.book(demand("abcd", tenant=each)).worker_id for each in (QUIET, LOUD)]
    assert chosen == ["warm", "cold"]
