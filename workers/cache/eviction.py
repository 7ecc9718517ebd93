"""The order in which a cache evicts its idle entries, on the device and in host memory."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)

# Every reuse rate starts at 1, as if entries that fill this fraction of the cache had been stored
# and then all reused.
_PRIOR_FRACTION = 1 / 32
# Without this cap, new conversations could be evicted before they have had a chance to return.
_MAX_WORTH = 8.0
# This fraction of the idle entries is evicted from one queue before the queues are ranked again.
_BATCH_FRACTION = 1 / 256


class Owner(NamedTuple):
    """Whom a cached entry is kept for."""

    tenant: str = ""
    returning: bool = False  # the entry belongs to a conversation that has come back before


@dataclass(slots=True)
class _Queue(Generic[Item]):
    """One owner's idle entries, and decaying counts of the entries it has stored and reused."""

    items: OrderedDict[Item, int] = field(default_factory=OrderedDict)  # the tick each became idle
    stored: float = 0.0
    reused: float = 0.0


class EvictionOrder(Generic[Item]):
    """A set of idle entries, with a least-recently-used queue for each owner.

    The next victim is the queue head with the greatest `age x its tenant's entries / worth`. So a
    tenant that floods the cache with new prompts evicts mostly its own entries, and what a tenant
    has abandoned is evicted in the end. Age is counted in ticks, one for each entry that becomes
    idle.

    A new conversation's `worth` is 1. A returning conversation's is the recent reuse rate of the
    tenant's returning conversations, divided by that of its new ones.
    """

    def __init__(self) -> None:
        self.ticks = 0
        self._queues: dict[Owner, _Queue[Item]] = {}
        self._useless: _Queue[Item] = _Queue()  # these are evicted before all others
        self._queue_of: dict[Item, _Queue[Item]] = {}
        self._peak_size = 1  # stands for the size of the cache, which this class is not told
        self._stored_since_decay = 0
        self._victims = self._useless  # the queue that is being evicted from
        self._batch_left = 0  # evictions until the queues are ranked again

    def __len__(self) -> int:
        return len(self._queue_of)

    def __contains__(self, item: Item) -> bool:
        return item in self._queue_of

    def __iter__(self) -> Iterator[Item]:
        """Yield the entries queue by queue, starting with the queue that would be evicted from."""
        for queue in (self._useless, *self._ranked()):
            yield from queue.items

    def add(self, item: Item, owner: Owner) -> None:
        queue = self._queue_of[item] = self._queues.get(owner) or self._new_queue(owner)
        queue.items[item] = self.ticks
        self.ticks += 1

    def remove(self, item: Item) -> None:
        del self._queue_of.pop(item).items[item]

    def mark_useless(self, item: Item) -> None:
        """Have an entry evicted before all those that are not marked."""
        self.remove(item)
        self._queue_of[item] = self._useless
        self._useless.items[item] = self.ticks

    def is_useless(self, item: Item) -> bool:
        return item in self._useless.items

    def first(self) -> Item:
        """Return the next entry to evict. The caller removes it."""
        if self._useless.items:
            return next(iter(self._useless.items))
        if self._batch_left <= 0 or not self._victims.items:
            self._victims = self._ranked()[0]
            self._batch_left = int(_BATCH_FRACTION * len(self._queue_of))
        self._batch_left -= 1
        return next(iter(self._victims.items))

    def count_stored(self, owner: Owner) -> None:
        """Count a new entry towards its owner's reuse rate."""
        (self._queues.get(owner) or self._new_queue(owner)).stored += 1
        self._stored_since_decay += 1
        if self._stored_since_decay > self._peak_size:
            self._decay()

    def count_reused(self, owner: Owner) -> None:
        """Count the first reuse of an entry, for the owner that stored it."""
        (self._queues.get(owner) or self._new_queue(owner)).reused += 1

    def _new_queue(self, owner: Owner) -> _Queue[Item]:
        return self._queues.setdefault(owner, _Queue())

    def _decay(self) -> None:
        """Halve all counts once a cacheful has been stored, and forget owners that have left."""
        self._peak_size = max(self._peak_size, len(self._queue_of))
        if self._stored_since_decay <= self._peak_size:
            return
        self._stored_since_decay = 0
        self._queues = {
            owner: queue
            for owner, queue in self._queues.items()
            if queue.items or queue.stored >= 1
        }
        for queue in self._queues.values():
            queue.stored /= 2
            queue.reused /= 2

    def _ranked(self) -> list[_Queue[Item]]:
        """Return the queues that have entries, starting with the one to evict from."""
        tenant_entries: Counter[str] = Counter()
        for owner, queue in self._queues.items():
            tenant_entries[owner.tenant] += len(queue.items)

        def staleness(owner: Owner) -> float:
            age = self.ticks - next(iter(self._queues[owner].items.values()))
            # The worth is at least 1, because a new conversation may continue a reused prefix, and
            # its blocks are of no use once that prefix has been evicted.
            worth = max(1.0, self._reuse_rate(owner) / self._reuse_rate(Owner(owner.tenant)))
            return age * tenant_entries[owner.tenant] / min(worth, _MAX_WORTH)

        owners = [owner for owner, queue in self._queues.items() if queue.items]
        return [self._queues[owner] for owner in sorted(owners, key=staleness, reverse=True)]

    def _reuse_rate(self, owner: Owner) -> float:
        queue = self._queues.get(owner) or _Queue()
        prior = _PRIOR_FRACTION * self._peak_size
        return min(1.0, (queue.reused + prior) / (queue.stored + prior))
