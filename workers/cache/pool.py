"""The pool of KV blocks: reference counts, prefix caching by hash, and eviction."""

from collections.abc import Iterable, MutableSequence

from ..common.protocol.events import CacheEvents
from .changes import ChangeLog
from .eviction import EvictionOrder, Owner

STATES = -1  # takes the place of a cache group in a page that is a snapshot of recurrent state
NOBODY = Owner()

Page = tuple[bytes, int]
"""Names what a block holds: a hash and a cache group, or a snapshot's key and `STATES`."""

EvictedPage = tuple[Page, Owner, int]
"""An evicted page, its owner, and the block that still holds its bytes."""


class BlockPool:
    """Blocks that are each in use, evictable (published and unreferenced) or empty.

    To publish a full block is to list it under its hash, so that other requests can reuse it. A
    cache group is a set of layers with the same attention window, which share a block table. The
    events that routers receive cover only the first group, which is a full-attention group if the
    model has one.
    """

    def __init__(self, blocks: int, groups: int = 1, changes: ChangeLog | None = None) -> None:
        self.size = blocks
        self.evictions = 0
        self.references = [0] * blocks
        # For each cache group, the block that holds each hash.
        self.published: list[dict[bytes, int]] = [{} for _ in range(groups)]
        self.owners = [NOBODY] * blocks
        # The evicted pages that a tier could still save. None unless a `TierSet` collects them.
        self.evicted: list[EvictedPage] | None = None
        self.subscribers: list[MutableSequence[Page]] = []  # see `Cache.subscribe`
        self._pages: list[Page | None] = [None] * blocks
        self._reused = [False] * blocks  # whether each has had a hit since it was stored
        self._empty = list(reversed(range(blocks)))
        self._evictable: EvictionOrder[int] = EvictionOrder()
        self._changes = changes or ChangeLog()

    @property
    def available(self) -> int:
        """How many blocks could be allocated: the empty ones and the evictable ones."""
        return len(self._empty) + len(self._evictable)

    @property
    def used(self) -> int:
        return self.size - self.available

    @property
    def empty(self) -> int:
        return len(self._empty)

    def find(self, page: Page) -> int | None:
        """Return the block that holds a page of this pool's kind, if any does."""
        key, group = page
        # `STATES` is -1, so as an index it selects a state pool's only group.
        return self.published[group].get(key)

    def allocate(self) -> int:
        """Return a block with one reference, evicting a cached block if none is empty."""
        block = self._empty.pop() if self._empty else self._evict()
        self.references[block] = 1
        return block

    def acquire(self, block: int) -> None:
        """Add a reference to a block that is published or in use."""
        if self.references[block] == 0:
            self._evictable.remove(block)
        self.references[block] += 1

    def reuse(self, blocks: Iterable[int]) -> bool:
        """Acquire the blocks of a cache hit. Return whether it is the first hit on the last one."""
        is_first_hit = False
        for block in blocks:
            self.acquire(block)
            is_first_hit = not self._reused[block]
            if is_first_hit:
                self._reused[block] = True
                owner = self.owners[block]
                self._evictable.count_reused(owner)
                if not owner.returning:
                    self.owners[block] = Owner(owner.tenant, returning=True)
        return is_first_hit

    def release(self, block: int) -> None:
        """Drop a reference. Without any, a block is evictable if published, and else empty."""
        assert self.references[block] > 0, "a block was released twice"
        self.references[block] -= 1
        if self.references[block] > 0:
            return
        if self._pages[block] is None:
            self._empty.append(block)
        else:
            self._evictable.add(block, self.owners[block])

    def mark_useless(self, block: int) -> None:
        """If a block is evictable, have it evicted first and saved to no tier."""
        if block in self._evictable:
            self._evictable.mark_useless(block)

    def is_writable(self, block: int) -> bool:
        return self.references[block] == 1 and self._pages[block] is None

    def publish(self, block: int, block_hash: bytes, group: int, owner: Owner = NOBODY) -> int:
        """Publish a full block, and return the block that the caller now refers to.

        That is an equal block if one was published first, in which case this one is released.
        """
        assert self.is_writable(block), "only a block's sole writer may publish it"
        kept = self.published[group].setdefault(block_hash, block)
        if kept == block:
            page = self._pages[block] = (block_hash, group)
            self.owners[block] = owner
            self._reused[block] = False
            self._evictable.count_stored(owner)
            self._note(page, stored=True)
        else:
            self.acquire(kept)
            self.release(block)
        return kept

    def clear(self, tenant: str | None = None) -> None:
        """Unpublish one tenant's blocks, or all. Sequences keep the blocks that they refer to."""
        for block, page in enumerate(self._pages):
            if page and tenant in (None, self.owners[block].tenant):
                self.acquire(block)
                self._unpublish(block)
                self.release(block)

    def drain_events(self) -> CacheEvents:
        """Return the hashes that were published and unpublished since the last call."""
        return self._changes.drain()

    def _next_victim(self) -> int:
        return self._evictable.first()

    def _evict(self) -> int:
        block = self._next_victim()
        worth_saving = not self._evictable.is_useless(block)
        self._evictable.remove(block)
        self._displace(block, worth_saving)
        return block

    def _displace(self, block: int, worth_saving: bool) -> None:
        """Unpublish a block that is about to be overwritten, and list it for the tiers to save."""
        page = self._unpublish(block)
        self.evictions += 1
        if worth_saving and self.evicted is not None:
            self.evicted.append((page, self.owners[block], block))

    def _unpublish(self, block: int) -> Page:
        page = self._pages[block]
        self._pages[block] = None
        assert page is not None
        del self.published[page[1]][page[0]]
        self._note(page, stored=False)
        return page

    def _note(self, page: Page, stored: bool) -> None:
        self._changes.note_page(page, stored)
        if stored and page[1] != STATES:
            for queue in self.subscribers:
                queue.append(page)
