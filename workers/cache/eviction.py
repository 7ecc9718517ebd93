"""Which idle entry of a cache goes first, on the device and in every tier."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)

_PRIOR = 1 / 32  # of the cache: so many entries count as reused before any has been
_MOST_WORTH = 8.0  # or new conversations could be evicted too soon ever to show their worth
_RUN = 1 / 256  # of the cache: so many go from a queue before the queues are compared again


class Owner(NamedTuple):
    tenant: str = ""
    returning: bool = False  # the entry belongs to a conversation that has come back before


@dataclass(slots=True)
class _Queue(Generic[Item]):
    items: OrderedDict[Item, int] = field(default_factory=OrderedDict)  # when each became idle
    stored: float = 0.0  # lately
    reused: float = 0.0


class EvictionOrder(Generic[Item]):
    """Each owner has a queue, least recently used first.

    The next to go is the head with the greatest `age x its tenant's entries / worth`. So a flood
    of new prompts evicts itself, and what a tenant has abandoned goes in the end. An entry of a
    returning conversation is worth as much more as those have lately been likelier to be reused.
    Time is counted in entries that became idle.
    """

    def __init__(self) -> None:
        self.ticks = 0
        self._queues: dict[Owner, _Queue[Item]] = {}
        self._spent: _Queue[Item] = _Queue()  # these go before all others
        self._where: dict[Item, _Queue[Item]] = {}
        self._scale = 1  # the most that it has held
        self._since_decay = 0
        self._victims, self._run = self._spent, 0

    def __len__(self) -> int:
        return len(self._where)

    def __contains__(self, item: Item) -> bool:
        return item in self._where

    def __iter__(self) -> Iterator[Item]:
        """Queue after queue, starting with the next to go."""
        for queue in (self._spent, *self._ranked()):
            yield from queue.items

    def add(self, item: Item, owner: Owner) -> None:
        queue = self._where[item] = self._queues.get(owner) or self._open(owner)
        queue.items[item] = self.ticks
        self.ticks += 1

    def remove(self, item: Item) -> None:
        del self._where.pop(item).items[item]

    def spend(self, item: Item) -> None:
        """It is of no more use, and goes first."""
        self.remove(item)
        self._where[item], self._spent.items[item] = self._spent, self.ticks

    def is_spent(self, item: Item) -> bool:
        return item in self._spent.items

    def first(self) -> Item:
        if self._spent.items:
            return next(iter(self._spent.items))
        if self._run <= 0 or not self._victims.items:
            self._victims, self._run = self._ranked()[0], int(_RUN * len(self._where))
        self._run -= 1
        return next(iter(self._victims.items))

    def count_stored(self, owner: Owner) -> None:
        (self._queues.get(owner) or self._open(owner)).stored += 1
        self._since_decay += 1
        if self._since_decay > self._scale:
            self._decay()

    def count_reused(self, owner: Owner) -> None:
        """Once for an entry, with the owner that stored it."""
        (self._queues.get(owner) or self._open(owner)).reused += 1

    def _open(self, owner: Owner) -> _Queue[Item]:
        return self._queues.setdefault(owner, _Queue())

    def _decay(self) -> None:
        self._scale = max(self._scale, len(self._where))
        if self._since_decay > self._scale:
            self._since_decay = 0
            self._queues = {o: q for o, q in self._queues.items() if q.items or q.stored >= 1}
            for queue in self._queues.values():
                queue.stored, queue.reused = queue.stored / 2, queue.reused / 2

    def _ranked(self) -> list[_Queue[Item]]:
        held: Counter[str] = Counter()
        for owner, queue in self._queues.items():
            held[owner.tenant] += len(queue.items)

        def staleness(owner: Owner) -> float:
            age = self.ticks - next(iter(self._queues[owner].items.values()))
            # At least 1: a new conversation may continue a reused prefix, and must not outlive it.
            worth = max(1.0, self._chance(owner) / self._chance(Owner(owner.tenant)))
            return age * held[owner.tenant] / min(worth, _MOST_WORTH)

        owners = [owner for owner, queue in self._queues.items() if queue.items]
        return [self._queues[owner] for owner in sorted(owners, key=staleness, reverse=True)]

    def _chance(self, owner: Owner) -> float:
        queue, prior = self._queues.get(owner) or _Queue(), _PRIOR * self._scale
        return min(1.0, (queue.reused + prior) / (queue.stored + prior))
