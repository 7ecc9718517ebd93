"""Blocks of KV: who refers to them, what they hold, and which go first."""

from collections.abc import Iterable, MutableSequence

from ..common.protocol.events import CacheEvents
from .changes import ChangeLog
from .eviction import EvictionOrder, Owner

STATES = -1  # stands for the snapshots of recurrent state, where a cache group is asked for
NOBODY = Owner()

Page = tuple[bytes, int]
"""What a block or a slot holds: a hash and a cache group, or a snapshot's key and `STATES`."""

EvictedPage = tuple[Page, Owner, int]
"""An evicted page, its owner, and the block that still holds its bytes."""


class BlockPool:
    """A block is in use, evictable (published and unreferenced) or empty.

    Events cover the first cache group, which is a full-attention group if the model has one.
    """

    def __init__(self, blocks: int, groups: int = 1, changes: ChangeLog | None = None) -> None:
        self.size = blocks
        self.evictions = 0
        self.references = [0] * blocks
        self.published: list[dict[bytes, int]] = [{} for _ in range(groups)]
        self.owners = [NOBODY] * blocks
        # Whoever sets these to lists must empty them: the blocks that a host tier could still
        # save, and the pages that a disk tier has not heard of.
        self.evicted: list[EvictedPage] | None = None
        self.subscribers: list[MutableSequence[Page]] = []
        self._pages: list[Page | None] = [None] * blocks
        self._reused = [False] * blocks
        self._empty = list(reversed(range(blocks)))
        self._evictable: EvictionOrder[int] = EvictionOrder()
        self._changes = changes or ChangeLog()

    @property
    def available(self) -> int:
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
        return self.published[group].get(key)  # `STATES` is -1, and so a state pool's only group

    def allocate(self) -> int:
        block = self._empty.pop() if self._empty else self._evict()
        self.references[block] = 1
        return block

    def acquire(self, block: int) -> None:
        if self.references[block] == 0:
            self._evictable.remove(block)
        self.references[block] += 1

    def reuse(self, blocks: Iterable[int]) -> bool:
        """Acquire a hit. Say whether it is the first to reach its last block."""
        first = False
        for block in blocks:
            self.acquire(block)
            if first := not self._reused[block]:
                owner, self._reused[block] = self.owners[block], True
                self._evictable.count_reused(owner)
                self.owners[block] = owner if owner.returning else Owner(owner.tenant, True)
        return first

    def release(self, block: int) -> None:
        assert self.references[block] > 0, "a block was released twice"
        self.references[block] -= 1
        if self.references[block] > 0:
            return
        if self._pages[block] is None:
            self._empty.append(block)
        else:
            self._evictable.add(block, self.owners[block])

    def mark_useless(self, block: int) -> None:
        """If it is evictable, it goes first, and to no other tier."""
        if block in self._evictable:
            self._evictable.spend(block)

    def is_writable(self, block: int) -> bool:
        return self.references[block] == 1 and self._pages[block] is None

    def publish(self, block: int, block_hash: bytes, group: int, owner: Owner = NOBODY) -> int:
        """Return the block to keep: this one, or an equal one that was published first."""
        assert self.is_writable(block), "only a block's sole writer may publish it"
        kept = self.published[group].setdefault(block_hash, block)
        if kept == block:
            page = self._pages[block] = (block_hash, group)
            self.assign(block, owner)
            self._note(page, stored=True)
        else:
            self.acquire(kept)
            self.release(block)
        return kept

    def assign(self, block: int, owner: Owner) -> None:
        """Count a referenced block as newly stored."""
        self.owners[block], self._reused[block] = owner, False
        self._evictable.count_stored(owner)

    def clear(self, tenant: str | None = None) -> None:
        """Unpublish one tenant's blocks, or all. Whoever refers to one keeps it."""
        for block, page in enumerate(self._pages):
            if page and tenant in (None, self.owners[block].tenant):
                self.acquire(block)
                self._unpublish(block)
                self.release(block)

    def drain_events(self) -> CacheEvents:
        return self._changes.drain()

    def _next_victim(self) -> int:
        return self._evictable.first()

    def _evict(self) -> int:
        block = self._next_victim()
        worth_saving = not self._evictable.is_spent(block)
        self._evictable.remove(block)
        self._displace(block, worth_saving)
        return block

    def _displace(self, block: int, worth_saving: bool) -> None:
        page = self._unpublish(block)
        self.evictions += 1
        if worth_saving and self.evicted is not None:
            self.evicted.append((page, self.owners[block], block))

    def _unpublish(self, block: int) -> Page:
        page, self._pages[block] = self._pages[block], None
        assert page is not None
        del self.published[page[1]][page[0]]
        self._note(page, stored=False)
        return page

    def _note(self, page: Page, stored: bool) -> None:
        self._changes.note_page(page, stored)
        if stored and page[1] != STATES:
            for queue in self.subscribers:
                queue.append(page)
