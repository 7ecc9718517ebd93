"""Every tenant's quota at one router, kept in step with the other routers'."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ....configs.access import AccessSettings
from .keyring import KeyOwner, Keyring
from .quotas import LIMITS, Quota, RequestUsage, UsageTotals

logger = logging.getLogger(__name__)

SHARE_S = 0.5  # how often the routers exchange their usage
_FORGET_ROUNDS = 120  # a router that is silent for this many exchanges is forgotten

_TOKENS = {
    "prompt_tokens": "A tenant's prompt tokens, those of encoders included.",
    "cached_tokens": "Those of them that were found in a cache.",
    "generation_tokens": "Tokens generated for a tenant.",
}
_BY_MODEL = {
    "requests": "A tenant's requests that reached a model or an adapter.",
    "prompt_tokens": "A tenant's prompt tokens, by model.",
    "cached_tokens": "A tenant's prompt tokens that were found in a cache, by model.",
    "generation_tokens": "Tokens generated for a tenant, by model.",
}


class RouterUsage(NamedTuple):
    """One router's usage totals, by tenant id."""

    router: str  # a random id, which is new at each start
    tenants: dict[str, UsageTotals]


class Tenants(Collector):
    """Holds one router's keyring and quotas, and exports the tenants' metrics.

    Quotas are kept by tenant id, so they outlast a change of the tenant's keys or limits.
    """

    def __init__(self, settings: AccessSettings, secret: bytes | None = None) -> None:
        self.keyring = Keyring(settings, secret)
        self._id = secrets.token_hex(8)
        self._quotas: defaultdict[str, Quota] = defaultdict(Quota)
        # For each other router: the round in which it last reported, and what it reported.
        self._reports: dict[str, tuple[int, dict[str, UsageTotals]]] = {}
        self._rounds = 0

    def new_request_usage(self, owner: KeyOwner) -> RequestUsage:
        return RequestUsage(self._quota(owner))

    def tallies(self) -> RouterUsage:
        """Return this router's totals for the tenants that have limits."""
        return RouterUsage(
            self._id, {name: quota.totals() for name, quota in self._limited().items()}
        )

    def absorb(self, routers: Iterable[RouterUsage]) -> None:
        """Charge the quotas for what the other routers have used since their last reports."""
        self._rounds += 1
        quotas = self._limited()
        for quota in quotas.values():
            quota.running_elsewhere = 0
        for router, totals in routers:
            if router == self._id:
                continue
            _, earlier_totals = self._reports.get(router, (0, {}))
            self._reports[router] = self._rounds, totals
            for name in totals.keys() & quotas.keys():
                now = totals[name]
                before = earlier_totals.get(name, now)
                quota = quotas[name]
                quota.requests.take(now.requests - before.requests)
                quota.tokens.take(now.tokens - before.tokens)
                quota.running_elsewhere += now.running
        oldest = self._rounds - _FORGET_ROUNDS
        self._reports = {
            name: report for name, report in self._reports.items() if report[0] > oldest
        }

    async def share(self, ask: Callable[[], Awaitable[Iterable[RouterUsage]]]) -> None:
        """Keep absorbing the usage that `ask` fetches from the routers, until cancelled."""
        while True:
            try:
                if self._limited():
                    self.absorb(await ask())
            except Exception:
                logger.exception("The other routers' usage could not be read.")
            await asyncio.sleep(SHARE_S)

    def collect(self) -> Iterator[Metric]:
        text = "1 while a file of keys is missing, empty or wrong."
        yield GaugeMetricFamily("prefixserve_keys_stale", text, self.keyring.stale)
        keys = self.keyring.keys
        owners = keys.owners.values() if keys.required else ()
        quotas = {owner.tenant.id: self._quota(owner) for owner in owners}
        running = GaugeMetricFamily(
            "prefixserve_tenant_requests_running",
            "A tenant's requests under way.",
            labels=["tenant"],
        )
        requests = _counter("requests", "A tenant's POST requests, by status.", "status")
        limited = _counter("requests_limited", "Those refused for one of its limits.", "limit")
        tokens = {name: _counter(name, text) for name, text in _TOKENS.items()}
        for tenant, quota in quotas.items():
            running.add_metric([tenant], quota.running)
            for family, counts in (requests, quota.statuses), (limited, quota.limited):
                for label, count in counts.items():
                    family.add_metric([tenant, str(label)], count)
            for name, family in tokens.items():
                family.add_metric([tenant], getattr(quota, name))
        yield from (running, requests, limited, *tokens.values())
        for name, text in _BY_MODEL.items():
            family = _counter(f"model_{name}", text, "model")
            for tenant, quota in quotas.items():
                for model, usage in quota.by_model.items():
                    family.add_metric([tenant, model], usage[name])
            yield family

    def _quota(self, owner: KeyOwner) -> Quota:
        """Return the tenant's quota, updated to its current limits."""
        quota = self._quotas[owner.tenant.id]
        quota.set_limits(owner.limits)
        return quota

    def _limited(self) -> dict[str, Quota]:
        """Return the quotas of the tenants that have any limit, by tenant id."""
        return {
            owner.tenant.id: self._quota(owner)
            for owner in self.keyring.keys.owners.values()
            if any(getattr(owner.limits, name) for name in LIMITS)
        }


def without_tenants(families: Iterable[Metric]) -> list[Metric]:
    """Return the metrics that may be shown without the admin key."""
    return [each for each in families if not each.name.startswith("prefixserve_tenant_")]


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"prefixserve_tenant_{name}", text, labels=["tenant", *labels])
