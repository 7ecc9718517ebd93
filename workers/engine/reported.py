"""What a worker's routers have been told of its tiers, and what they have not yet."""

from collections import defaultdict
from collections.abc import Mapping

from ..cache.changes import ChangeLog
from ..common.protocol.events import CacheEvents


class Reported:
    def __init__(self) -> None:
        self._changes: dict[str, ChangeLog] = defaultdict(ChangeLog)
        self._held: dict[str, set[bytes]] = defaultdict(set)  # as of the last drain

    def extend(self, by_tier: Mapping[str, CacheEvents]) -> None:
        for tier, events in by_tier.items():
            self._changes[tier].extend(events)

    def drain(self) -> dict[str, CacheEvents]:
        by_tier = {tier: changes.drain() for tier, changes in self._changes.items()}
        for tier, events in by_tier.items():
            self._held[tier].difference_update(events.removed)
            self._held[tier].update(events.stored)
        return {tier: events for tier, events in by_tier.items() if events.stored or events.removed}

    def snapshot(self) -> dict[str, CacheEvents]:
        return {tier: CacheEvents(stored=tuple(held)) for tier, held in self._held.items() if held}
