"""Where a worker's pages are, and how they go down from the device."""

from collections.abc import Callable, Container, Iterator, Sequence
from itertools import groupby

from ...common.protocol.events import DISK, HOST
from ..cache import Cache, kind_of
from ..pool import Page
from ..table import BlockMap
from .copying import CopiedRead, Copier, PageBatch, Read, chunks
from .disk.tier import DiskStore, DiskTier
from .failures import FailureLog
from .host import HostTier

DEVICE = "device"
_GATHER_BYTES = 32 << 20
_NO_MEMORY = MemoryError, RuntimeError  # torch raises the latter for pinned memory


def window_bytes(cache_bytes: float) -> int:
    """The most that is on its way from disks and peers at once. As much may be on its way out."""
    return int(min(max(cache_bytes / 4, 64 << 20), 1 << 30))


class _Union:
    def __init__(self, parts: Sequence[Container[bytes]]) -> None:
        self._parts = parts

    def __contains__(self, key: object) -> bool:
        for part in self._parts:  # noqa: SIM110 (`any` would make a generator for each block)
            if key in part:
                return True
        return False


class TierSet:
    def __init__(
        self, cache: Cache, copier: Copier, host_bytes: int, store: DiskStore | None
    ) -> None:
        self.cache, self.copier, self.probe = cache, copier, cache.table()
        sizes = zip(cache.pools, copier.page_bytes, strict=True)
        self.window = window_bytes(sum(pool.size * size for pool, size in sizes))
        self.failures = FailureLog()
        try:
            self.host = HostTier(cache, copier, host_bytes)
        except _NO_MEMORY as error:
            self.failures.report("The host tier is off, as kv_host_gb cannot be allocated", error)
            self.host, host_bytes = HostTier(cache, copier, 0), 0
        self.disk: DiskTier | None = None
        if store:
            self.disk = DiskTier(store, cache, self.host, copier.page_bytes, self.window)
        self.block_map: dict[str, BlockMap] = {DEVICE: cache.block_map}  # nearest first
        if host_bytes:
            self.block_map[HOST] = self.host.block_map
            for pool in cache.pools:
                pool.evicted = []
        if self.disk:
            self.block_map[DISK] = self.disk.block_map

    def size_of(self, pages: Sequence[Page]) -> int:
        """Of a run of one kind."""
        return len(pages) * self.copier.page_bytes[kind_of(pages[0])] if pages else 0

    def match(self, hashes: Sequence[bytes], tiers: Sequence[str]) -> int:
        groups = zip(*(self.block_map[tier] for tier in tiers), strict=True)
        return self.probe.match(hashes, [_Union(parts) for parts in groups])

    def nearest(self, tiers: Sequence[str]) -> Callable[[Page], str | None]:
        block_map = [(tier, self.block_map[tier]) for tier in tiers]

        def tier_of(page: Page) -> str | None:
            for tier, groups in block_map:
                if page[0] in groups[page[1]]:
                    return tier
            return None

        return tier_of

    def save_evicted(self, held: bool = False) -> None:
        """Call this before anything writes to blocks that were allocated since the last call."""
        for kind, pool in enumerate(self.cache.pools):
            if evicted := pool.evicted:
                pool.evicted = []
                self.host.save(kind, evicted, held)

    def gather(self, pages: Sequence[Page]) -> Iterator[tuple[list[Page], Read]]:
        """Reads for another thread, up to the first page that is nowhere. They pin nothing."""
        for tier, run in groupby(pages, self.nearest(list(self.block_map))):
            if tier is None:
                return
            for chunk in chunks(run, self.copier.page_bytes, _GATHER_BYTES):
                if (read := self._read(tier, chunk)) is None:
                    return
                yield chunk, read

    def _read(self, tier: str, pages: Sequence[Page]) -> Read | None:
        """None if there is no host memory for a copy of the pages."""
        if tier == DISK and self.disk:
            return self.disk.store.read(pages)
        kind, rows = kind_of(pages[0]), range(len(pages))
        try:
            if tier == HOST:
                return self.host.duplicate(pages)
            memory = self.copier.allocate(kind, len(pages))
        except _NO_MEMORY as error:
            self.failures.report("Blocks could not be copied for the disk tier or a peer", error)
            return None
        blocks = [self.cache.block_map[group][key] for key, group in pages]
        return CopiedRead(
            PageBatch(memory, rows), [self.copier.save(kind, blocks, memory, rows, False)]
        )


class Pins:
    """Keeps published pages on the device."""

    def __init__(self, cache: Cache, pages: Sequence[Page]) -> None:
        self.pages, self._cache = pages, cache
        self.blocks = {page: block for page in pages if (block := cache.find(page)) is not None}
        for page, block in self.blocks.items():
            cache.pool_of(page).acquire(block)

    def release(self) -> None:
        """Tail first, so that prefixes outlive suffixes."""
        for page in reversed(self.pages):
            if (block := self.blocks.pop(page, None)) is not None:
                self._cache.pool_of(page).release(block)
