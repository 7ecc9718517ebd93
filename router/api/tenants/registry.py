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
from .keyring import Keyring, Member
from .quotas import LIMITS, Quota, RequestUsage, Tally

logger = logging.getLogger(__name__)

SHARE_S = 0.5
_FORGET_ROUNDS = 120  # without a word from a router

_TOKENS = {
    "prompt_tokens": "A tenant's prompt tokens, those of encoders included.",
    "cached_tokens": "Those of them that were found in a cache.",
    "generation_tokens": "Tokens generated for a tenant.",
}


class Tallies(NamedTuple):
    router: str  # new at each start
    tenants: dict[str, Tally]


class Tenants(Collector):
    """Quotas go by a tenant's id, so they outlast a change of its keys or its limits."""

    def __init__(self, settings: AccessSettings, secret: bytes | None = None) -> None:
        self.keyring = Keyring(settings, secret)
        self._id = secrets.token_hex(8)
        self._quotas: defaultdict[str, Quota] = defaultdict(Quota)
        self._heard: dict[str, tuple[int, dict[str, Tally]]] = {}  # by router: when, and what
        self._rounds = 0

    def ticket(self, member: Member) -> RequestUsage:
        return RequestUsage(self._quota(member))

    def tallies(self) -> Tallies:
        return Tallies(self._id, {name: quota.tally() for name, quota in self._limited().items()})

    def absorb(self, routers: Iterable[Tallies]) -> None:
        """Charge what the others have drawn since they were last heard."""
        self._rounds += 1
        quotas = self._limited()
        for quota in quotas.values():
            quota.running_elsewhere = 0
        for router, tallies in routers:
            if router == self._id:
                continue
            _, earlier = self._heard.get(router, (0, {}))
            self._heard[router] = self._rounds, tallies
            for name in tallies.keys() & quotas.keys():
                quota, now, before = quotas[name], tallies[name], earlier.get(name, tallies[name])
                quota.requests.take(now.requests - before.requests)
                quota.tokens.take(now.tokens - before.tokens)
                quota.running_elsewhere += now.running
        oldest = self._rounds - _FORGET_ROUNDS
        self._heard = {name: heard for name, heard in self._heard.items() if heard[0] > oldest}

    async def share(self, ask: Callable[[], Awaitable[Iterable[Tallies]]]) -> None:
        """Runs until it is cancelled."""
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
        keys, by = self.keyring.keys, ["tenant"]
        members = keys.members.values() if keys.required else ()
        running = GaugeMetricFamily(
            "prefixserve_tenant_requests_running", "A tenant's requests under way.", labels=by
        )
        requests = _counter("requests", "A tenant's POST requests, by status.", "status")
        limited = _counter("requests_limited", "Those refused for one of its limits.", "limit")
        tokens = {name: _counter(name, text) for name, text in _TOKENS.items()}
        for tenant, quota in {each.tenant.id: self._quota(each) for each in members}.items():
            running.add_metric([tenant], quota.running)
            for family, counts in (requests, quota.statuses), (limited, quota.limited):
                for label, count in counts.items():
                    family.add_metric([tenant, str(label)], count)
            for name, family in tokens.items():
                family.add_metric([tenant], getattr(quota, name))
        yield from (running, requests, limited, *tokens.values())

    def _quota(self, member: Member) -> Quota:
        quota = self._quotas[member.tenant.id]
        quota.set_terms(member.terms)
        return quota

    def _limited(self) -> dict[str, Quota]:
        return {
            member.tenant.id: self._quota(member)
            for member in self.keyring.keys.members.values()
            if any(getattr(member.terms, name) for name in LIMITS)
        }


def without_tenants(families: Iterable[Metric]) -> list[Metric]:
    """The series that may be shown without the admin key."""
    return [each for each in families if not each.name.startswith("prefixserve_tenant_")]


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"prefixserve_tenant_{name}", text, labels=["tenant", *labels])
