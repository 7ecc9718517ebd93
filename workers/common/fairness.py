"""Weighted fairness between tenants, as routers, engines and encoders all apply it.

Tenants are compared by what they use divided by their weight, so a tenant of weight 2 may have
twice as much as a tenant of weight 1.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from .protocol.requests import Tenant

# One decoding step of one sequence counts as this many prompt tokens of a tenant's service.
OUTPUT_COST = 2


@dataclass(slots=True, eq=False)
class ServiceAccount:
    """One tenant's counter in a fair queue. The tenant with the least `service` goes next."""

    weight: float = 1.0
    service: float = 0.0  # the tokens that the tenant has been served, divided by its weight

    def service_for(self, tokens: float) -> float:
        """Return how much `service` the tenant is charged for so many tokens."""
        return tokens / self.weight

    def charge(self, tokens: float) -> None:
        """Record that the tenant has been served so many tokens."""
        self.service += self.service_for(tokens)


def tokens_served_meanwhile(
    tokens: float, weight: float, queues: Iterable[tuple[float, float]]
) -> float:
    """Return how many tokens a fair queue serves from `queues` while it serves one tenant's.

    That tenant has `weight`, and waits for `tokens`. Each of `queues` is a tenant's (waiting
    tokens, weight), and is served in proportion to its weight until it is empty.
    """
    return sum([min(waiting, tokens * queue_weight / weight) for waiting, queue_weight in queues])


def usage_per_weight(usages: Iterable[tuple[Tenant, float]]) -> defaultdict[str, float]:
    """Sum (tenant, amount) pairs by the tenant's id, each amount divided by the tenant's weight."""
    totals: defaultdict[str, float] = defaultdict(float)
    for tenant, amount in usages:
        totals[tenant.id] += amount / tenant.weight
    return totals


def admits(tenant: Tenant, queued: Iterable[Tenant], count: int, limit: int) -> bool:
    """Return whether a queue that holds `count` requests takes another from `tenant`.

    A queue at its `limit` admits only a tenant that holds less than its weighted share of the
    limit. No request is dropped for it: the other tenants are refused until the queue has shrunk.
    `queued` gives the tenant of each request in the queue, and is read only if the queue is full.
    """
    if count < limit:
        return True
    held = 0
    weights = {tenant.id: tenant.weight}
    for holder in queued:
        if holder.id == tenant.id:
            held += 1
        weights.setdefault(holder.id, holder.weight)
    return held < limit * tenant.weight / sum(weights.values())
