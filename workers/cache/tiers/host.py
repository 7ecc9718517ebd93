"""The host tier: what the device evicts. A page that goes back gives up its slot first."""

from collections import deque
from collections.abc import Iterable, Sequence

from ...common.protocol.events import TierStats
from ..cache import Cache, kind_of
from ..changes import ChangeLog
from ..eviction import Owner
from ..pool import BlockPool, Page
from .copying import CopiedRead, Copier, Copy, PageBatch


class HostTier:
    """Blocks and states share its bytes as they share the device's. With no bytes it is empty."""

    def __init__(self, cache: Cache, copier: Copier, size: int) -> None:
        self.changes = ChangeLog()
        self._copier, self._stored_bytes = copier, 0
        kinds = list(zip(cache.pools, copier.page_bytes, strict=True))
        device_bytes = sum(pool.size * page_bytes for pool, page_bytes in kinds)
        slots = [
            pool.size * size // device_bytes if page_bytes or not size else pool.size
            for pool, page_bytes in kinds
        ]
        # First, so that a size which is far too large fails before its pools fill the memory.
        self._memory = [copier.allocate(kind, count) for kind, count in enumerate(slots)]
        self.pools = [
            BlockPool(count, len(pool.published), self.changes)
            for count, pool in zip(slots, cache.pools, strict=True)
        ]
        self.block_map = [published for pool in self.pools for published in pool.published]
        self._saves: deque[tuple[Copy, int, list[int]]] = deque()  # unfinished: kind and slots

    @property
    def stats(self) -> TierStats:
        kinds = list(zip(self.pools, self._copier.page_bytes, strict=True))
        return TierStats(
            bytes_held=sum((pool.size - pool.empty) * size for pool, size in kinds),
            bytes_total=sum(pool.size * size for pool, size in kinds),
            stored_bytes=self._stored_bytes,
            evictions=sum(pool.evictions for pool in self.pools),
        )

    def find(self, page: Page) -> int | None:
        return self.block_map[page[1]].get(page[0])

    def save(self, kind: int, evicted: Sequence[tuple[Page, Owner, int]], held: bool) -> None:
        """If not all fit, it keeps those that were evicted last."""
        self.settle()
        pool, slots, blocks, rows = self.pools[kind], [], [], []
        for page, owner, block in reversed(evicted):
            if (slot := self.find(page)) is not None:
                pool.acquire(slot)
            elif pool.available:
                slot = pool.publish(pool.allocate(), *page, owner)
                blocks.append(block)
                rows.append(slot)
            else:
                continue
            slots.append(slot)
        self._stored_bytes += len(rows) * self._copier.page_bytes[kind]
        copy = self._copier.save(kind, blocks, self._memory[kind], rows, held)
        self._saves.append((copy, kind, slots[::-1]))
        self.settle()

    def settle(self) -> None:
        while self._saves and self._saves[0][0].done():
            _, kind, slots = self._saves.popleft()
            for slot in slots:
                self.pools[kind].release(slot)

    def read(self, pages: Sequence[Page]) -> "_PinnedRead":
        kind, slots = kind_of(pages[0]), [self.block_map[group][key] for key, group in pages]
        self.pools[kind].reuse(slots)
        return _PinnedRead(self._view(kind, slots), self.pools[kind])

    def duplicate(self, pages: Sequence[Page]) -> CopiedRead:
        """A read that pins nothing, for another thread."""
        slots = [self.block_map[group][key] for key, group in pages]
        memory = self._view(kind_of(pages[0]), slots).result().memory
        return CopiedRead(PageBatch(memory[slots], range(len(slots))))

    def spend(self, pages: Iterable[Page]) -> None:
        for page in pages:
            if (slot := self.find(page)) is not None:
                self.pools[kind_of(page)].spend(slot)

    def clear(self, tenant: str | None) -> None:
        for pool in self.pools:
            pool.clear(tenant)

    def _view(self, kind: int, slots: list[int]) -> CopiedRead:
        wanted = set(slots)
        filling = [
            copy for copy, of, rows in self._saves if of == kind and wanted.intersection(rows)
        ]
        return CopiedRead(PageBatch(self._memory[kind], slots), filling)


class _PinnedRead:
    def __init__(self, view: CopiedRead, pool: BlockPool) -> None:
        self.done, self.result = view.done, view.result
        self._slots, self._pool = view.batch.rows, pool

    def cancel(self) -> None:
        for slot in reversed(self._slots):
            self._pool.release(slot)
