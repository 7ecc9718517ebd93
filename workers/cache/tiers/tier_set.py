"""A worker's list of tiers: which of them holds a page, and how pages leave and enter the device.

An evicted block keeps its contents until something writes to it, so evicted pages are saved in
batches. Only steps and loads write to device blocks, and both start here. Those methods, and the
ones that look into the tiers, first save the batch; no code outside this file has to.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import groupby
from typing import TypeVar

from ...common.protocol.events import CacheEvents
from ...common.protocol.peers import Fetch
from ..cache import Cache, kind_of
from ..pool import BlockPool, Page
from ..table import BlockMap
from .copying import ALLOCATION_ERRORS, CopiedRead, Copier, Copy, PageBatch, Read, split_into_chunks
from .failures import FailureLog
from .meter import TierMeter
from .tier import Source, Tier

DEVICE = "device"
_EXPORT_CHUNK_BYTES = 32 << 20

Step = TypeVar("Step")
Result = TypeVar("Result")


def window_bytes(cache_bytes: float) -> int:
    """Return how much host memory may buffer pages in transit, for a device cache of this size.

    The limit applies once to all loads together, and once to the disk tier's writes.
    """
    return int(min(max(cache_bytes / 4, 64 << 20), 1 << 30))


class TierSet:
    """The device's cache and the tiers behind it, nearest first. Each tier is built with one."""

    def __init__(
        self,
        cache: Cache,
        copier: Copier | None,
        clock: Callable[[], float],
        wake: Callable[[], None],
    ) -> None:
        self.cache = cache
        self.clock = clock
        self.wake = wake  # any thread may call it to have the tiers polled soon
        self.failures = FailureLog()
        self.probe = cache.table()  # holds no blocks; it only matches hashes and lists pages
        self.tiers: dict[str, Tier] = {}
        self.meters: dict[str, TierMeter] = {}
        self.block_maps: dict[str, BlockMap] = {DEVICE: cache.block_map}
        self._copier = copier

    @property
    def copier(self) -> Copier:
        assert self._copier, "a cache without a copier can have no tiers"
        return self._copier

    @property
    def device_bytes(self) -> int:
        """The size of the device's cache, recurrent states included."""
        kinds = zip(self.cache.pools, self.copier.page_bytes, strict=True)
        return sum([pool.size * page_bytes for pool, page_bytes in kinds])

    @property
    def window_bytes(self) -> int:
        return window_bytes(self.device_bytes)

    @property
    def pools_by_tier(self) -> list[Sequence[BlockPool]]:
        """The pools of the device, and those of each tier in host memory."""
        return [self.cache.pools] + [tier.pools for tier in self.tiers.values() if tier.pools]

    def add(self, tier: Tier) -> None:
        """Append a tier, as the farthest so far."""
        assert tier.name not in (DEVICE, *self.tiers), f"two tiers are named {tier.name!r}"
        self.meters[tier.name] = TierMeter(tier.speed, self.clock)
        self.tiers[tier.name] = tier
        if tier.block_map:
            self.block_maps[tier.name] = tier.block_map
        if tier.saves_evicted:
            for pool in self.cache.pools:
                pool.evicted = pool.evicted or []

    def size_of(self, pages: Sequence[Page]) -> int:
        """Return the bytes in a run of pages that are all of one kind."""
        return len(pages) * self.copier.page_bytes[kind_of(pages[0])] if pages else 0

    def match(self, hashes: Sequence[bytes], tier_names: Iterable[str]) -> int:
        """Return how many leading blocks could be reused from these tiers together."""
        groups = zip(*(self.block_maps[name] for name in tier_names), strict=True)
        return self.probe.match(hashes, [_Union(parts) for parts in groups])

    def nearest(self, tier_names: Iterable[str]) -> Callable[[Page], str | None]:
        """Return a function that names the first of these tiers that holds a page."""
        block_maps = [(name, self.block_maps[name]) for name in tier_names]

        def tier_of(page: Page) -> str | None:
            key, group = page
            for name, block_map in block_maps:
                if key in block_map[group]:
                    return name
            return None

        return tier_of

    def tenant_of(self, page: Page) -> str | None:
        """Return the tenant of a page on the device or in host memory, or None for other pages."""
        for pools in self.pools_by_tier:
            pool = pools[kind_of(page)]
            if (block := pool.find(page)) is not None:
                return pool.owners[block].tenant
        return None

    def sources(self, fetch: Fetch | None) -> list[Source]:
        """Return where a request with this hint from the router can read, nearest first."""
        self._save_evicted()
        return [source for tier in self.tiers.values() if (source := tier.source(fetch))]

    def submit_step(self, submit: Callable[[Step], Result], step: Step) -> Result:
        """Return `submit(step)`, after saving the evicted pages that the step may overwrite."""
        self._save_evicted()
        return submit(step)

    def load(self, kind: int, batch: PageBatch) -> tuple[list[int], Copy]:
        """Allocate a device block for each page of a batch, and start to copy the pages there."""
        self._save_evicted()  # steps may write to blocks that were allocated before now
        pool = self.cache.pools[kind]
        blocks = [pool.allocate() for _ in batch.rows]
        self._save_evicted(held=True)
        return blocks, self.copier.load(kind, blocks, batch.memory, batch.rows)

    def export(self, pages: Sequence[Page]) -> Iterator[tuple[list[Page], Read]]:
        """Yield chunks of the pages with a read of each, up to the first that cannot be read.

        Each page comes from the nearest place that holds it. The reads pin nothing, and may be
        used on another thread.
        """
        self._save_evicted()
        for name, run in groupby(pages, self.nearest(self.block_maps)):
            if name is None:
                return
            export = self._export_from_device if name == DEVICE else self.tiers[name].export
            for chunk in split_into_chunks(run, self.copier.page_bytes, _EXPORT_CHUNK_BYTES):
                try:
                    read = export(chunk)
                except ALLOCATION_ERRORS as error:
                    self.failures.report("Blocks could not be copied for a tier or a peer", error)
                    return
                if read is None:
                    return
                yield chunk, read

    def poll(self) -> None:
        self._save_evicted()
        for tier in self.tiers.values():
            tier.poll()

    def drain_events(self) -> dict[str, CacheEvents]:
        """Return what has changed since the last call, for each tier in which anything has."""
        self._save_evicted()
        events_by_tier = {}
        for name, tier in self.tiers.items():
            tier.update_block_map()
            events = tier.changes.drain()
            if events.stored or events.removed:
                events_by_tier[name] = events
        return events_by_tier

    def clear(self, tenant: str | None) -> list[Future[None]]:
        """Remove one tenant's pages everywhere, or all pages. Return the unfinished removals."""
        self._save_evicted()  # otherwise a tier would get these pages after it was cleared
        self.cache.clear(tenant)
        return [removal for tier in self.tiers.values() if (removal := tier.clear(tenant))]

    def _save_evicted(self, held: bool = False) -> None:
        for kind, pool in enumerate(self.cache.pools):
            if evicted := pool.evicted:
                pool.evicted = []
                for tier in self.tiers.values():
                    tier.on_evicted(kind, evicted, held)

    def _export_from_device(self, pages: Sequence[Page]) -> Read:
        kind = kind_of(pages[0])
        memory = self.copier.allocate(kind, len(pages))
        rows = range(len(pages))
        blocks = [self.cache.block_map[group][key] for key, group in pages]
        copy = self.copier.save(kind, blocks, memory, rows, False)
        return CopiedRead(PageBatch(memory, rows), [copy])


class Pins:
    """Holds a reference to each of some pages that is on the device, so that none is evicted."""

    def __init__(self, cache: Cache, pages: Sequence[Page]) -> None:
        self.pages = pages
        self.blocks = {page: block for page in pages if (block := cache.find(page)) is not None}
        self._cache = cache
        for page, block in self.blocks.items():
            cache.pool_of(page).acquire(block)

    def release(self) -> None:
        """Release the last page first, so that a prefix is evicted after its suffixes."""
        for page in reversed(self.pages):
            if (block := self.blocks.pop(page, None)) is not None:
                self._cache.pool_of(page).release(block)


class _Union:
    """Contains whatever any of its parts contains."""

    def __init__(self, parts: Sequence[Container[bytes]]) -> None:
        self._parts = parts

    def __contains__(self, key: object) -> bool:
        for part in self._parts:  # noqa: SIM110 (`any` would make a generator for each block)
            if key in part:
                return True
        return False
