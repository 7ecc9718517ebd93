"""The real tiers over copies, a disk and links that take virtual time and move no bytes."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ...workers.cache.cache import Cache
from ...workers.cache.eviction import EvictionOrder, Owner
from ...workers.cache.pool import Page
from ...workers.cache.tiers.copying import PageBatch, Read, Source
from ...workers.cache.tiers.meter import Speed
from ...workers.cache.tiers.tiers import Tiers
from ...workers.common.protocol.events import PEER, Rates, TierStats
from ...workers.common.protocol.peers import Peer

_CHUNK_BYTES = 256 << 20
_NO_MEMORY = np.empty((0, 0), np.uint8)


@dataclass(frozen=True)
class TierModel:
    token_bytes: int
    host_tokens: int = 0
    host: Speed = Speed(0.0, 50e9)  # noqa: RUF009
    link: Speed | None = None  # between workers, for each receiver


class _Timed(NamedTuple):
    """A copy, a read or a write."""

    clock: Callable[[], float]
    batch: PageBatch

    def done(self) -> bool:
        return self.clock() >= self.batch.ended_s

    def wait(self) -> float:
        return self.batch.ended_s - self.batch.began_s

    def result(self) -> PageBatch:
        return self.batch

    def cancel(self) -> None:
        """The time that it has booked stays booked."""


class _Channel:
    """Carries one thing at a time."""

    def __init__(self, speed: Speed, page_bytes: int, clock: Callable[[], float]) -> None:
        self._speed, self._page_bytes, self._clock = speed, page_bytes, clock
        self._free_at_s = 0.0

    def carry(self, pages: int, ends: list[float], ready_s: float = 0.0) -> _Timed:
        began_s = max(self._clock() + self._speed.latency_s, self._free_at_s)
        self._free_at_s = began_s + pages * self._page_bytes / self._speed.bytes_per_s
        heappush(ends, ended_s := max(self._free_at_s, ready_s))
        return _Timed(self._clock, PageBatch(_NO_MEMORY, range(pages), began_s, ended_s))


class _Mover:
    def __init__(self, down: _Channel, up: _Channel, page_bytes: int, ends: list[float]) -> None:
        self.page_bytes, self._down, self._up, self._ends = [page_bytes], down, up, ends

    def allocate(self, kind: int, pages: int) -> np.ndarray:
        return np.empty((pages, 0), np.uint8)

    def save(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int], held: bool
    ) -> _Timed:
        return self._down.carry(len(blocks), self._ends)

    def load(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int]
    ) -> _Timed:
        return self._up.carry(len(blocks), self._ends)


class ModelledDisk:
    """One node's. Give it to each of the workers that share it."""

    def __init__(
        self, blocks: int, block_bytes: int, speed: Speed, clock: Callable[[], float]
    ) -> None:
        self.blocks, self.block_bytes, self.speed, self.evictions = blocks, block_bytes, speed, 0
        self.reads, self.writes = (_Channel(speed, block_bytes, clock) for _ in range(2))
        self.tenants: dict[Page, str] = {}
        self.inboxes: list[list[tuple[Page, bool]]] = []
        self._order: EvictionOrder[Page] = EvictionOrder()

    def put(self, page: Page, tenant: str) -> None:
        if page in self.tenants:
            self._order.remove(page)
        else:
            self.tenants[page] = tenant
            self._announce(page, stored=True)
        self._order.add(page, Owner(tenant))
        if len(self.tenants) > self.blocks:
            self.remove(self._order.first())
            self.evictions += 1

    def remove(self, page: Page) -> None:
        del self.tenants[page]
        self._order.remove(page)
        self._announce(page, stored=False)

    def _announce(self, page: Page, stored: bool) -> None:
        for inbox in self.inboxes:
            inbox.append((page, stored))


class _Store:
    chunk_bytes = _CHUNK_BYTES

    def __init__(self, disk: ModelledDisk, ends: list[float]) -> None:
        self.speed, self._disk, self._ends, self._written = disk.speed, disk, ends, 0
        self.wake: Callable[[], None] = lambda: None
        self._inbox = [(page, True) for page in disk.tenants]
        disk.inboxes.append(self._inbox)

    @property
    def stats(self) -> TierStats:
        disk, size = self._disk, self._disk.block_bytes
        held, total, stored = len(disk.tenants) * size, disk.blocks * size, self._written * size
        return TierStats(held, total, stored_bytes=stored, evictions=disk.evictions)

    def news(self) -> list[tuple[Page, bool]]:
        news, self._inbox[:] = self._inbox[:], []
        return news

    def read(self, pages: Sequence[Page]) -> _Timed:
        found = list(takewhile(self._disk.tenants.__contains__, pages))
        return self._disk.reads.carry(len(found), self._ends)

    def write(self, pages: Sequence[Page], tenants: Sequence[str], read: Read) -> _Timed:
        for page, tenant in zip(pages, tenants, strict=True):
            self._disk.put(page, tenant)
        self._written += len(pages)
        return self._disk.writes.carry(len(pages), self._ends)

    def touch(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):
            if (tenant := self._disk.tenants.get(page)) is not None:
                self._disk.put(page, tenant)

    def clear(self, tenant: str | None) -> Future[None]:
        for page, owner in list(self._disk.tenants.items()):
            if tenant in (None, owner):
                self._disk.remove(page)
        cleared: Future[None] = Future()
        cleared.set_result(None)
        return cleared

    def close(self) -> None:
        self._disk.inboxes[:] = [inbox for inbox in self._disk.inboxes if inbox is not self._inbox]


class ModelledTiers(Tiers):
    """For a model without recurrent state. `peers` has every worker's tiers, by worker id."""

    def __init__(
        self,
        cache: Cache,
        model: TierModel,
        rates: Rates,
        clock: Callable[[], float],
        peers: Mapping[str, Tiers],
        disk: ModelledDisk | None = None,
    ) -> None:
        self._ends: list[float] = []  # a heap: when each thing that it has begun is done
        self._peers, page_bytes = peers, model.token_bytes * cache.capacity.block_size
        down, up = (_Channel(model.host, page_bytes, clock) for _ in range(2))
        super().__init__(
            cache,
            _Mover(down, up, page_bytes, self._ends),
            lambda: rates,
            model.host_tokens * model.token_bytes,
            _Store(disk, self._ends) if disk else None,
            host_speed=model.host,
            clock=clock,
        )
        if model.link:
            self._link = _Channel(model.link, page_bytes, clock)
            self.join_peers(self._source_at, model.link)

    def poll(self) -> None:
        self._woken.clear()
        while self._ends and self._ends[0] <= self._clock():
            heappop(self._ends)
        super().poll()

    def next_poll_s(self) -> float | None:
        """When the scheduler should run again, even if no step ends and no request comes."""
        if self._woken.is_set():
            return self._clock()
        disk = self.places.disk
        times = self._ends[:1] if self._loader.transfers or (disk and disk.unwritten) else []
        times += [lease.ends_at_s for lease in self._leases]
        return max(self._clock(), min(times)) if times else None

    def _source_at(self, peer: Peer) -> Source:
        def read(pages: Sequence[Page]) -> _Timed:
            count, ready_s, other = 0, 0.0, self._peers.get(peer.worker_id)
            for asked, part in other.export(pages) if other else ():
                batch = part.result()
                count, ready_s = count + len(batch.rows), max(ready_s, batch.ended_s)
                if len(batch.rows) < len(asked):
                    break
            if other:
                other.wake()  # it may have let go of a lease
            return self._link.carry(count, self._ends, ready_s)

        return Source(PEER, read, _CHUNK_BYTES, peer.worker_id)
