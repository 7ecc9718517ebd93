"""Blocks of KV: who refers to them, what they hold, and which go first."""

from collections import OrderedDict

from ..protocol.events import CacheEvents
from .changes import ChangeLog


class BlockPool:
    """A block is in use, evictable (published and unreferenced) or empty.

    Events cover the first cache group, which is a full-attention group if the model has one.
    """

    def __init__(self, blocks: int, groups: int = 1, changes: ChangeLog | None = None) -> None:
        self.size = blocks
        self.evictions = 0
        self.references = [0] * blocks
        self.published: list[dict[bytes, int]] = [{} for _ in range(groups)]
        self._keys: list[tuple[bytes, int] | None] = [None] * blocks
        self._empty = list(reversed(range(blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._changes = changes or ChangeLog()

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def used(self) -> int:
        return self.size - self.available

    def allocate(self) -> int:
        block = self._empty.pop() if self._empty else self._evict()
        self.references[block] = 1
        return block

    def acquire(self, block: int) -> None:
        if self.references[block] == 0:
            del self._evictable[block]
        self.references[block] += 1

    def release(self, block: int) -> None:
        assert self.references[block] > 0, "a block was released twice"
        self.references[block] -= 1
        if self.references[block] > 0:
            return
        if self._keys[block] is None:
            self._empty.append(block)
        else:
            self._evictable[block] = None

    def is_writable(self, block: int) -> bool:
        return self.references[block] == 1 and self._keys[block] is None

    def publish(self, block: int, block_hash: bytes, group: int) -> int:
        """Return the block to keep: this one, or an equal one that was published first."""
        assert self.is_writable(block), "only a block's sole writer may publish it"
        kept = self.published[group].setdefault(block_hash, block)
        if kept == block:
            self._keys[block] = (block_hash, group)
            self._note(block_hash, group, stored=True)
        else:
            self.acquire(kept)
            self.release(block)
        return kept

    def drain_events(self) -> CacheEvents:
        return self._changes.drain()

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        self._unpublish(block)
        return block

    def _unpublish(self, block: int) -> None:
        key, self._keys[block] = self._keys[block], None
        assert key is not None
        block_hash, group = key
        del self.published[group][block_hash]
        self._note(block_hash, group, stored=False)
        self.evictions += 1

    def _note(self, block_hash: bytes, group: int, stored: bool) -> None:
        if group == 0:
            self._changes.note(block_hash, stored)
