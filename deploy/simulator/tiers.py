"""The real KV tiers, over copies, disks and links that take virtual time and move no bytes."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ...workers.cache.cache import Cache
from ...workers.cache.eviction import EvictionOrder, Owner
from ...workers.cache.pool import Page
from ...workers.cache.tiers.copying import PageBatch, Read
from ...workers.cache.tiers.disk.tier import DiskTier
from ...workers.cache.tiers.host import HostTier
from ...workers.cache.tiers.meter import Speed
from ...workers.cache.tiers.peer import PeerTier
from ...workers.cache.tiers.tiers import Tiers
from ...workers.common.protocol.events import Rates, TierStats
from ...workers.common.protocol.peers import Peer

_CHUNK_BYTES = 256 << 20
_NO_MEMORY = np.empty((0, 0), np.uint8)


@dataclass(frozen=True)
class TierModel:
    """The sizes and speeds that all the simulated workers share."""

    token_bytes: int
    host_tokens: int
    host: Speed  # of copies between the device and host memory, in each direction
    link: Speed | None  # of fetches from other workers, for each receiver


class _Operation(NamedTuple):
    """A copy, a read or a write that ends at a known virtual time."""

    clock: Callable[[], float]
    batch: PageBatch

    def done(self) -> bool:
        return self.clock() >= self.batch.ended_s

    def wait(self) -> float:
        return self.batch.ended_s - self.batch.began_s

    def result(self) -> PageBatch:
        return self.batch

    def cancel(self) -> None:
        """Do nothing: a cancelled operation still occupies its channel."""


class _Channel:
    """A bus, a disk or a link, which carries one operation at a time."""

    def __init__(self, speed: Speed, page_bytes: int, clock: Callable[[], float]) -> None:
        self._speed = speed
        self._page_bytes = page_bytes
        self._clock = clock
        self._free_at_s = 0.0

    def carry(self, pages: int, end_times: list[float], not_before_s: float = 0.0) -> _Operation:
        """Queue an operation that ends no earlier than `not_before_s`.

        Its end is pushed on `end_times`, the heap of the worker that will wait for it.
        """
        began_s = max(self._clock() + self._speed.latency_s, self._free_at_s)
        self._free_at_s = began_s + pages * self._page_bytes / self._speed.bytes_per_s
        ended_s = max(self._free_at_s, not_before_s)
        heappush(end_times, ended_s)
        return _Operation(self._clock, PageBatch(_NO_MEMORY, range(pages), began_s, ended_s))


class _ModelledCopier:
    """A `Copier` with a channel for each direction."""

    def __init__(
        self, speed: Speed, page_bytes: int, clock: Callable[[], float], end_times: list[float]
    ) -> None:
        self.page_bytes = [page_bytes]
        self._to_host = _Channel(speed, page_bytes, clock)
        self._to_device = _Channel(speed, page_bytes, clock)
        self._end_times = end_times

    def allocate(self, kind: int, pages: int) -> np.ndarray:
        return np.empty((pages, 0), np.uint8)

    def save(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int], held: bool
    ) -> _Operation:
        return self._to_host.carry(len(blocks), self._end_times)

    def load(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int]
    ) -> _Operation:
        return self._to_device.carry(len(blocks), self._end_times)


class ModelledDisk:
    """The disk of one node, which all of that node's workers share."""

    def __init__(
        self, blocks: int, block_bytes: int, speed: Speed, clock: Callable[[], float]
    ) -> None:
        self.blocks = blocks
        self.block_bytes = block_bytes
        self.speed = speed
        self.evictions = 0
        self.reads = _Channel(speed, block_bytes, clock)
        self.writes = _Channel(speed, block_bytes, clock)
        self.tenants: dict[Page, str] = {}  # of every stored page
        self.inboxes: list[list[tuple[Page, bool]]] = []  # each worker's unread changes
        self._order: EvictionOrder[Page] = EvictionOrder()

    def put(self, page: Page, tenant: str) -> None:
        """Store a page, or mark it as just used. Evict another page if the disk is then full."""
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


class _ModelledStore:
    """One worker's `DiskStore` on a modelled disk."""

    chunk_bytes = _CHUNK_BYTES

    def __init__(self, disk: ModelledDisk, end_times: list[float]) -> None:
        self.speed = disk.speed
        self._disk = disk
        self._end_times = end_times
        self._written_pages = 0
        self._inbox = [(page, True) for page in disk.tenants]
        disk.inboxes.append(self._inbox)

    @property
    def stats(self) -> TierStats:
        disk = self._disk
        return TierStats(
            bytes_held=len(disk.tenants) * disk.block_bytes,
            bytes_total=disk.blocks * disk.block_bytes,
            stored_bytes=self._written_pages * disk.block_bytes,
            evictions=disk.evictions,
        )

    def drain_changes(self) -> list[tuple[Page, bool]]:
        changes = self._inbox.copy()
        self._inbox.clear()
        return changes

    def read(self, pages: Sequence[Page]) -> _Operation:
        stored = list(takewhile(self._disk.tenants.__contains__, pages))
        return self._disk.reads.carry(len(stored), self._end_times)

    def write(self, pages: Sequence[Page], tenants: Sequence[str], read: Read) -> _Operation:
        for page, tenant in zip(pages, tenants, strict=True):
            self._disk.put(page, tenant)
        self._written_pages += len(pages)
        return self._disk.writes.carry(len(pages), self._end_times)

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
    """One simulated worker's tiers, for a model without recurrent state.

    `peers` holds the peer tier of every worker, by worker id. This worker adds its own to it.
    """

    def __init__(
        self,
        worker_id: str,
        cache: Cache,
        model: TierModel,
        rates: Rates,
        clock: Callable[[], float],
        peers: dict[str, PeerTier],
        disk: ModelledDisk | None,
    ) -> None:
        self._clock = clock
        self._peers = peers
        self._end_times: list[float] = []  # a heap of the times at which its operations end
        self.peer_tier: PeerTier | None = None
        page_bytes = model.token_bytes * cache.capacity.block_size
        copier = _ModelledCopier(model.host, page_bytes, clock, self._end_times)
        super().__init__(cache, copier, lambda: rates, clock)
        if model.host_tokens:
            self.add(HostTier(self.tier_set, model.host_tokens * model.token_bytes, model.host))
        if disk:
            self.add(DiskTier(self.tier_set, _ModelledStore(disk, self._end_times)))
        if model.link:
            self._link = _Channel(model.link, page_bytes, clock)
            self.peer_tier = PeerTier(
                self.tier_set, self.loader, self._read_from_peer, model.link, _CHUNK_BYTES
            )
            self.add(self.peer_tier)
            peers[worker_id] = self.peer_tier

    def poll(self) -> None:
        self._woken.clear()
        while self._end_times and self._end_times[0] <= self._clock():
            heappop(self._end_times)
        super().poll()

    def next_poll_s(self) -> float | None:
        """Return when the scheduler must run again even if no step ends and no request arrives."""
        if self._woken.is_set():
            return self._clock()
        times = []
        if self.loader.transfers or any(tier.unwritten for tier in self._tiers.values()):
            times += self._end_times[:1]
        if self.peer_tier:
            times += [lease.ends_at_s for lease in self.peer_tier.leases]
        return max(self._clock(), min(times)) if times else None

    def _read_from_peer(self, peer: Peer, pages: Sequence[Page]) -> _Operation:
        """Start a fetch, which cannot end before the peer has read the pages from its own tiers."""
        sent_pages = 0
        ready_s = 0.0
        if sender := self._peers.get(peer.worker_id):
            for chunk, read in sender.serve(pages):
                batch = read.result()
                sent_pages += len(batch.rows)
                ready_s = max(ready_s, batch.ended_s)
                if len(batch.rows) < len(chunk):
                    break
            sender.tier_set.wake()  # serving may have ended a lease, and so freed blocks
        return self._link.carry(sent_pages, self._end_times, ready_s)
