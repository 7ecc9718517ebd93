"""The host tier, which keeps the pages that the device evicts in host memory."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ....configs.engine import EngineSettings
from ...common.protocol.events import HOST, TierStats
from ...common.protocol.hashing import WorkerIdentity
from ...common.protocol.peers import Fetch
from ..cache import kind_of
from ..pool import BlockPool, EvictedPage, Page
from .copying import ALLOCATION_ERRORS, CopiedRead, Copy, PageBatch, Read
from .meter import Speed
from .tier import Source, Tier
from .tier_set import TierSet

DEFAULT_SPEED = Speed(0.0, 5e9)


def build_host_tier(
    tier_set: TierSet, settings: EngineSettings, identity: WorkerIdentity | None
) -> Tier | None:
    """Return a tier of `kv_host_gb`, or None if that is 0 or cannot be allocated."""
    size_bytes = int(settings.kv_host_gb * 2**30)
    if not size_bytes:
        return None
    try:
        return HostTier(tier_set, size_bytes)
    except ALLOCATION_ERRORS as error:
        tier_set.failures.report("The host tier is off, as kv_host_gb cannot be allocated", error)
        return None


class _Save(NamedTuple):
    """A copy from the device, and the slots that stay referenced until it ends."""

    copy: Copy
    kind: int
    slots: list[int]


class HostTier(Tier):
    """Slots of host memory, which KV blocks and recurrent states share in the device's proportion.

    The slot of a page that has gone back to the device is the first to be reused, so the sizes of
    the two caches add up.
    """

    name = HOST
    chunk_bytes = 128 << 20
    reads_in_place = True
    saves_evicted = True

    def __init__(self, tier_set: TierSet, size_bytes: int, speed: Speed = DEFAULT_SPEED) -> None:
        super().__init__()
        self.speed = speed
        self._copier = tier_set.copier
        self._stored_bytes = 0
        self._saves: deque[_Save] = deque()  # oldest first
        device_pools = tier_set.cache.pools
        slot_counts = []
        for pool, page_bytes in zip(device_pools, self._copier.page_bytes, strict=True):
            if page_bytes:
                slot_counts.append(pool.size * size_bytes // tier_set.device_bytes)
            else:  # the blocks of a model with only recurrent layers are empty
                slot_counts.append(pool.size)
        # Allocate first, so that a size which is far too large fails before its pools fill memory.
        self._memory = [self._copier.allocate(kind, n) for kind, n in enumerate(slot_counts)]
        self.pools = [
            BlockPool(count, len(pool.published), self.changes)
            for count, pool in zip(slot_counts, device_pools, strict=True)
        ]
        self._slots = [published for pool in self.pools for published in pool.published]
        self.block_map = self._slots

    @property
    def stats(self) -> TierStats:
        kinds = list(zip(self.pools, self._copier.page_bytes, strict=True))
        return TierStats(
            bytes_held=sum((pool.size - pool.empty) * size for pool, size in kinds),
            bytes_total=sum(pool.size * size for pool, size in kinds),
            stored_bytes=self._stored_bytes,
            evictions=sum(pool.evictions for pool in self.pools),
        )

    def source(self, fetch: Fetch | None) -> Source:
        return Source(self, self._read)

    def export(self, pages: Sequence[Page]) -> Read:
        """Return a copy of the pages.

        A view would have to pin their slots, which only the engine's thread may release.
        """
        slots = self._slots_of(pages)
        memory = self._view(kind_of(pages[0]), slots).result().memory
        return CopiedRead(PageBatch(memory[slots], range(len(slots))))

    def poll(self) -> None:
        """Release the slots whose copies from the device have ended."""
        while self._saves and self._saves[0].copy.done():
            save = self._saves.popleft()
            for slot in save.slots:
                self.pools[save.kind].release(slot)

    def on_evicted(self, kind: int, evicted: Sequence[EvictedPage], held: bool) -> None:
        """Save evicted pages. If not all of them fit, keep those that were evicted last."""
        self.poll()
        pool = self.pools[kind]
        slots = []  # of all the pages that are kept, including those that were here already
        new_slots = []
        device_blocks = []
        for page, owner, block in reversed(evicted):
            if (slot := pool.find(page)) is not None:
                pool.acquire(slot)
            elif pool.available:
                slot = pool.publish(pool.allocate(), *page, owner)
                device_blocks.append(block)
                new_slots.append(slot)
            else:
                continue
            slots.append(slot)
        self._stored_bytes += len(new_slots) * self._copier.page_bytes[kind]
        copy = self._copier.save(kind, device_blocks, self._memory[kind], new_slots, held)
        self._saves.append(_Save(copy, kind, slots[::-1]))
        self.poll()

    def on_loaded(self, pages: Sequence[Page]) -> None:
        for page in pages:
            pool = self.pools[kind_of(page)]
            if (slot := pool.find(page)) is not None:
                pool.mark_useless(slot)

    def clear(self, tenant: str | None) -> None:
        for pool in self.pools:
            pool.clear(tenant)

    def _slots_of(self, pages: Sequence[Page]) -> list[int]:
        return [self._slots[group][key] for key, group in pages]

    def _read(self, pages: Sequence[Page]) -> Read:
        kind = kind_of(pages[0])
        slots = self._slots_of(pages)
        self.pools[kind].reuse(slots)
        return _PinnedRead(self._view(kind, slots), self.pools[kind])

    def _view(self, kind: int, slots: list[int]) -> CopiedRead:
        """Return a read of the slots in place, which is done when any copies into them are."""
        wanted = set(slots)
        copies = [
            save.copy
            for save in self._saves
            if save.kind == kind and wanted.intersection(save.slots)
        ]
        return CopiedRead(PageBatch(self._memory[kind], slots), copies)


class _PinnedRead(NamedTuple):
    """A view of slots that stay referenced until the read is cancelled."""

    view: CopiedRead
    pool: BlockPool

    def done(self) -> bool:
        return self.view.done()

    def result(self) -> PageBatch:
        return self.view.result()

    def cancel(self) -> None:
        for slot in reversed(self.view.batch.rows):
            self.pool.release(slot)
