"""One prefix on its way to the device."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ...common.protocol.events import DISK, HOST, PEER
from ..cache import kind_of
from ..eviction import Owner
from ..pool import Page
from .copying import Copy, Read, Source
from .meter import TierMeter
from .tier_set import Pins, TierSet


@dataclass(slots=True)
class Chunk:
    source: Source
    pages: list[Page]
    read: Read | None = None
    asked_s: float = 0.0
    blocks: list[int] = field(default_factory=list)


class Transfer:
    """Chunks are asked for, copied to unpublished blocks, and published, all in order.

    It pins each page of the prefix that is on the device, until it is over. At the first failure
    it stops, and what came before stays cached.
    """

    def __init__(
        self,
        places: TierSet,
        meters: Mapping[str, TierMeter],
        clock: Callable[[], float],
        pages: Sequence[Page],
        chunks: Sequence[Chunk],
        tenant: str,
        patience_s: float,
    ) -> None:
        self.tenant, self.pins = tenant, Pins(places.cache, pages)
        self.missing = {page for chunk in chunks for page in chunk.pages}
        self.failed: Source | None = None
        self.stalled = self.stopped = False
        self.buffered_bytes = 0  # asked for from disks and peers, and not yet on the device
        self._places, self._meters, self._clock = places, meters, clock
        self._patience_s, self._discard = patience_s, False
        self.began_s = self._moved_s = clock()
        self._unasked = deque(chunk for chunk in chunks if chunk.source.tier != HOST)
        self._coming = deque(chunks)
        self._copies: deque[tuple[Chunk, Copy]] = deque()
        self._ended_s: dict[str, float] = {}  # when each tier's last page came
        for chunk in chunks:  # pinned now, or making room on the device could evict them
            if chunk.source.tier == HOST:
                chunk.read = chunk.source.read(chunk.pages)

    @property
    def over(self) -> bool:
        return not self._coming and not self._copies

    @property
    def copying(self) -> bool:
        return bool(self._copies) or bool(self._coming and self._coming[0].source.tier == HOST)

    @property
    def remaining_s(self) -> float:
        sizes: dict[str, int] = {}
        for chunk in [*self._coming, *(chunk for chunk, _ in self._copies)]:
            tier = chunk.source.tier
            sizes[tier] = sizes.get(tier, 0) + self._places.size_of(chunk.pages)
        return sum([self._meters[tier].seconds(size) for tier, size in sizes.items()])

    def advance(self, others_bytes: int) -> None:
        """Call between steps only. Other transfers have so much of the window."""
        self._publish_copied()
        while self._coming and (read := self._coming[0].read) and read.done():
            self._copy(self._coming.popleft(), read)
            self._publish_copied()
        if self._coming and (due := self._coming[0]).read:
            self.stalled = self._clock() - max(self._moved_s, due.asked_s) > self._patience_s
            if self.stalled:
                self._fail(due.source, f"it sent nothing for {self._patience_s:.1f} s")
        room = self._places.window - others_bytes
        while self._unasked and (not self.buffered_bytes or self.buffered_bytes < room):
            chunk = self._unasked.popleft()
            chunk.asked_s, chunk.read = self._clock(), chunk.source.read(chunk.pages)
            self.buffered_bytes += self._places.size_of(chunk.pages)
        if self.over:
            self.pins.release()
            for tier, ended_s in self._ended_s.items():
                self._meters[tier].loads += 1
                self._meters[tier].load_s += ended_s - self.began_s

    def stop(self, discard: bool = False) -> None:
        """Copies that have begun keep both their ends until they are done."""
        self.stopped, self._discard = True, self._discard or discard
        for chunk in reversed(self._coming):
            if chunk.read:
                chunk.read.cancel()
        self._coming.clear()
        self._unasked.clear()
        self.missing.clear()
        self.pins.release()

    def _copy(self, chunk: Chunk, read: Read) -> None:
        places, source, asked = self._places, chunk.source, chunk.pages
        cause: Exception | str = "a block was missing or failed its check"
        try:
            batch = read.result()
        except Exception as error:  # whatever it is, it is a miss
            batch, cause = None, error
        self._moved_s = self._clock()
        chunk.pages = asked[: len(batch.rows) if batch else 0]
        if len(chunk.pages) < len(asked):
            if source.tier == DISK and places.disk:
                places.disk.note(asked[len(chunk.pages)], stored=False)
            self._fail(source, cause)
        kind = kind_of(asked[0])
        pool = places.cache.pools[kind]
        if not batch or not 0 < len(chunk.pages) <= pool.available:
            self.stop()
            read.cancel()
            return
        if source.tier != HOST:
            size = places.size_of(chunk.pages)
            self._meters[source.tier].observe_read(size, chunk.asked_s, *batch[2:])
        chunk.blocks = [pool.allocate() for _ in chunk.pages]
        places.save_evicted(held=True)
        self._copies.append((chunk, places.copier.load(kind, chunk.blocks, *batch[:2])))

    def _publish_copied(self) -> None:
        while self._copies and self._copies[0][1].done():
            chunk, copy = self._copies.popleft()
            assert chunk.read
            chunk.read.cancel()
            self._account(chunk, copy.wait())
            pool = self._places.cache.pool_of(chunk.pages[0])
            if self._discard:
                for block in chunk.blocks:
                    pool.release(block)
                continue
            owner = Owner(self.tenant, returning=chunk.source.tier != PEER)
            for page, block in zip(chunk.pages, chunk.blocks, strict=True):
                self.pins.blocks[page] = pool.publish(block, *page, owner)
            self.missing.difference_update(chunk.pages)
            self._places.host.spend(chunk.pages)

    def _account(self, chunk: Chunk, copy_s: float) -> None:
        tier, size = chunk.source.tier, self._places.size_of(chunk.pages)
        meter, blocks = self._meters[tier], sum([group == 0 for _, group in chunk.pages])
        meter.loaded_bytes += size
        meter.hit_tokens += blocks * self._places.cache.capacity.block_size
        self._ended_s[tier] = self._moved_s = self._clock()
        if tier == HOST:
            meter.observe_copy(size, copy_s)
        else:
            self.buffered_bytes -= size

    def _fail(self, source: Source, cause: Exception | str) -> None:
        verb = "stalled" if self.stalled else "failed"
        self._places.failures.report(f"A load from the {source.tier} tier {verb}", cause)
        self.failed = source
        self._meters[source.tier].failures += 1
        self.stop()
