"""Carries the missing pages of one prefix from the tiers to the device."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..cache import kind_of
from ..eviction import Owner
from ..pool import Page
from .copying import Copy, Read, split_into_chunks
from .tier import Source
from .tier_set import Pins, TierSet

Route = list[tuple[Source, list[Page]]]
"""The pages of a prefix that the device lacks, in order, as runs that each have one source."""


@dataclass(slots=True)
class Chunk:
    """The pages of one read, and how far they have come."""

    source: Source
    pages: list[Page]
    read: Read | None = None  # set when the read starts
    asked_s: float = 0.0  # when the read started
    blocks: list[int] = field(default_factory=list)  # set when the copy to the device starts


class Transfer:
    """Reads chunks into host memory, copies them to new device blocks, and publishes those.

    Chunks pass each stage in order. Until the transfer is over, it pins every page of the prefix
    that is on the device. It stops at the first failure, and the pages before that stay cached.
    A source that sends nothing for `patience_s` has stalled, which counts as a failure.
    """

    def __init__(
        self, tier_set: TierSet, pages: Sequence[Page], route: Route, tenant: str, patience_s: float
    ) -> None:
        self.tenant = tenant
        self.pins = Pins(tier_set.cache, pages)
        self.missing = {page for _, run in route for page in run}  # still to be published
        self.failed_source: Source | None = None
        self.stalled = False
        self.stopped = False
        self.buffered_bytes = 0  # of the started reads that need host memory of their own
        self.began_s = tier_set.clock()
        self._tier_set = tier_set
        self._clock = tier_set.clock
        self._patience_s = patience_s
        self._progressed_s = self.began_s
        self._discard = False
        self._uncopied: deque[Chunk] = deque()  # their copies to the device have not started
        self._unread: deque[Chunk] = deque()  # of those, the ones whose reads have not started
        self._copies: deque[tuple[Chunk, Copy]] = deque()  # started, and not yet published
        self._last_page_s: dict[str, float] = {}  # when each tier's latest page was published
        page_bytes = tier_set.copier.page_bytes
        for source, run in route:
            for chunk_pages in split_into_chunks(run, page_bytes, source.tier.chunk_bytes):
                chunk = Chunk(source, chunk_pages)
                self._uncopied.append(chunk)
                if source.tier.reads_in_place:
                    # Pin the pages now. What the device evicts for this load could displace them.
                    chunk.read = source.read(chunk_pages)
                else:
                    self._unread.append(chunk)

    @property
    def over(self) -> bool:
        return not self._uncopied and not self._copies

    @property
    def copying(self) -> bool:
        """Whether the transfer is waiting for a copy to or from the device."""
        if self._copies:
            return True
        return bool(self._uncopied) and self._uncopied[0].source.tier.reads_in_place

    @property
    def remaining_s(self) -> float:
        """How long the unpublished chunks should take, at their tiers' measured rates."""
        chunks = list(self._uncopied) + [chunk for chunk, _ in self._copies]
        bytes_by_tier: Counter[str] = Counter()
        for chunk in chunks:
            bytes_by_tier[chunk.source.tier.name] += self._tier_set.size_of(chunk.pages)
        meters = self._tier_set.meters
        return sum([meters[name].seconds(size) for name, size in bytes_by_tier.items()])

    def advance(self, others_bytes: int) -> None:
        """Take each chunk as far as it can go without waiting. Call this only between steps.

        `others_bytes` is what other transfers have buffered, since all of them share one limit.
        """
        self._publish_copied()
        while self._uncopied:
            read = self._uncopied[0].read
            if read is None or not read.done():
                break
            self._start_copy(self._uncopied.popleft(), read)
            self._publish_copied()
        self._check_for_stall()
        self._start_reads(self._tier_set.window_bytes - others_bytes)
        if self.over:
            self.pins.release()
            for name, ended_s in self._last_page_s.items():
                meter = self._tier_set.meters[name]
                meter.loads += 1
                meter.load_s += ended_s - self.began_s

    def stop(self, discard: bool = False) -> None:
        """Cancel the reads, and unpin the prefix.

        Copies that have begun keep their memory and their blocks until they end. Their pages are
        then published, unless `discard` is set.
        """
        self.stopped = True
        self._discard = self._discard or discard
        for chunk in reversed(self._uncopied):
            if chunk.read:
                chunk.read.cancel()
        self._uncopied.clear()
        self._unread.clear()
        self.missing.clear()
        self.pins.release()

    def _check_for_stall(self) -> None:
        if not self._uncopied or self._uncopied[0].read is None:
            return
        chunk = self._uncopied[0]
        silent_s = self._clock() - max(self._progressed_s, chunk.asked_s)
        if silent_s > self._patience_s:
            self.stalled = True
            self._fail(chunk.source, f"it sent nothing for {self._patience_s:.1f} s")

    def _start_reads(self, max_bytes: int) -> None:
        """Start reads until `max_bytes` are buffered. One read is always allowed."""
        while self._unread and (not self.buffered_bytes or self.buffered_bytes < max_bytes):
            chunk = self._unread.popleft()
            chunk.asked_s = self._clock()
            chunk.read = chunk.source.read(chunk.pages)
            self.buffered_bytes += self._tier_set.size_of(chunk.pages)

    def _start_copy(self, chunk: Chunk, read: Read) -> None:
        """Copy to the device as many of a chunk's pages as its finished read has brought."""
        tier_set = self._tier_set
        tier = chunk.source.tier
        asked = chunk.pages
        cause: Exception | str = "a block was missing or failed its check"
        try:
            batch = read.result()
        except Exception as error:  # any failure of a tier is only a cache miss
            batch = None
            cause = error
        self._progressed_s = self._clock()
        arrived = len(batch.rows) if batch else 0
        chunk.pages = asked[:arrived]
        if arrived < len(asked):
            tier.on_missing(asked[arrived])
            self._fail(chunk.source, cause)
        kind = kind_of(asked[0])
        if not batch or not 0 < arrived <= tier_set.cache.pools[kind].available:
            self.stop()
            read.cancel()
            return
        if not tier.reads_in_place:
            size = tier_set.size_of(chunk.pages)
            meter = tier_set.meters[tier.name]
            meter.observe_read(size, chunk.asked_s, batch.began_s, batch.ended_s)
        chunk.blocks, copy = tier_set.load(kind, batch)
        self._copies.append((chunk, copy))

    def _publish_copied(self) -> None:
        while self._copies and self._copies[0][1].done():
            chunk, copy = self._copies.popleft()
            assert chunk.read
            chunk.read.cancel()  # its memory is no longer needed
            self._count_loaded(chunk, copy.wait())
            pool = self._tier_set.cache.pool_of(chunk.pages[0])
            if self._discard:
                for block in chunk.blocks:
                    pool.release(block)
                continue
            # A page that this worker's own tiers list belongs to a conversation that came back.
            owner = Owner(self.tenant, returning=bool(chunk.source.tier.block_map))
            for page, block in zip(chunk.pages, chunk.blocks, strict=True):
                self.pins.blocks[page] = pool.publish(block, *page, owner)
            self.missing.difference_update(chunk.pages)
            for tier in self._tier_set.tiers.values():
                tier.on_loaded(chunk.pages)

    def _count_loaded(self, chunk: Chunk, copy_s: float) -> None:
        tier = chunk.source.tier
        meter = self._tier_set.meters[tier.name]
        size = self._tier_set.size_of(chunk.pages)
        first_group_blocks = len([key for key, group in chunk.pages if group == 0])
        meter.loaded_bytes += size
        meter.hit_tokens += first_group_blocks * self._tier_set.cache.capacity.block_size
        self._progressed_s = self._clock()
        self._last_page_s[tier.name] = self._progressed_s
        if tier.reads_in_place:
            meter.observe_copy(size, copy_s)
        else:
            self.buffered_bytes -= size

    def _fail(self, source: Source, cause: Exception | str) -> None:
        name = source.tier.name
        verb = "stalled" if self.stalled else "failed"
        self._tier_set.failures.report(f"A load from the {name} tier {verb}", cause)
        self._tier_set.meters[name].failures += 1
        self.failed_source = source
        self.stop()
