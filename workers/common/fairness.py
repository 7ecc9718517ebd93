"""Whose request a full queue still takes. Routers and workers apply the one rule."""

from collections.abc import Iterable

from .protocol.requests import Tenant


def admits(tenant: Tenant, seated: Iterable[Tenant], count: int, limit: int) -> bool:
    """Beyond `limit`, only a tenant that holds less than its share of it.

    Nobody is thrown out: the others are refused until the queue is back within its limit.
    """
    if count < limit:
        return True
    own, weights = 0, {tenant.id: tenant.weight}
    for each in seated:
        own += each.id == tenant.id
        weights.setdefault(each.id, each.weight)
    return own < limit * tenant.weight / sum(weights.values())
