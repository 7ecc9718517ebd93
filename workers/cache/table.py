"""The block table: which KV blocks hold one sequence's tokens, in every cache group."""

from array import array
from collections.abc import Collection, Container, Sequence
from itertools import takewhile
from typing import Self

from .eviction import Owner
from .pool import NOBODY, BlockPool, Page

RELEASED = -1  # replaces a block that has left its group's sliding window

BlockMap = Sequence[Container[bytes]]
"""The cached hashes of each cache group, then the snapshots' keys if the model is recurrent."""


class BlockTable:
    """One sequence's blocks. A step `reserve`s its positions, writes them, and then `commit`s."""

    __slots__ = (
        "block_size",
        "commit_at",
        "groups",
        "owner",
        "packed",
        "pool",
        "published",
        "windows",
        "writable",
    )

    def __init__(self, pool: BlockPool, block_size: int, windows: Sequence[int | None]) -> None:
        self.pool = pool
        self.block_size = block_size
        self.windows = windows  # of each cache group, in tokens; None for full attention
        # The blocks that this table publishes are kept for this owner.
        self.owner = NOBODY
        self.groups = [array("i") for _ in windows]  # each group's blocks, in token order
        self.packed = (b"",) * len(windows)  # `groups` as bytes, which is how a step carries them
        self.published = 0  # leading blocks that are full and hashed
        self.writable = 0  # writing up to this position needs no `reserve`
        self.commit_at = 0  # computing fewer tokens than this fills no block, and needs no `commit`

    def match(self, hashes: Sequence[bytes], block_map: BlockMap | None = None) -> int:
        """Return how many leading blocks can be reused from `block_map`, or from the device.

        Every group needs all the blocks in its window at the end of the prefix.
        """
        count = len(hashes)
        block_map = block_map or self._block_map()
        for published, window in zip(block_map, self.windows, strict=False):
            if window is None:
                count = min(count, len(list(takewhile(published.__contains__, hashes))))
        while (missing := self._last_missing(hashes, count, block_map)) is not None:
            count = missing
        return count

    def pages(self, hashes: Sequence[bytes]) -> list[Page]:
        """Return every page that a hit on these blocks needs, in the order of their tokens."""
        firsts = list(enumerate(self._first_needed(len(hashes), size) for size in self.windows))
        return [
            (block_hash, group)
            for index, block_hash in enumerate(hashes)
            for group, first in firsts
            if index >= first
        ]

    def awaits(self, hashes: Sequence[bytes], computing: Collection[bytes | None]) -> bool:
        """Return whether the request should wait for a block that another request is computing.

        `hashes` are those of its blocks that missed the cache, and `computing` has the hash of the
        next block of each running prompt.
        """
        return bool(hashes) and hashes[0] in computing

    def adopt(self, hashes: Sequence[bytes]) -> None:
        """Start an empty table from blocks that `match` found."""
        for blocks, published, window in zip(
            self.groups, self.pool.published, self.windows, strict=True
        ):
            first = self._first_needed(len(hashes), window)
            blocks.extend([RELEASED] * first + [published[h] for h in hashes[first:]])
            # A prefix that has had no hit before is taken for a conversation that has come back for
            # its next turn. A shared system prompt has usually had hits already.
            if self.pool.reuse(blocks[first:]):
                self.owner = Owner(self.owner.tenant, returning=True)
        self.published = len(hashes)
        self._pack()

    def reserve(self, start: int, end: int, copies: list[tuple[int, int]]) -> bool:
        """Make positions `start:end` writable in all groups, or change nothing and return False.

        A shared block is replaced by a new one, and (source, target) is appended to `copies`.
        """
        pool = self.pool
        first = start // self.block_size
        held = len(self.groups[0])
        missing = max(0, -(-end // self.block_size) - held)
        shared = [b for b in self.groups if not pool.is_writable(b[first])] if first < held else ()
        if missing * len(self.groups) + len(shared) > pool.available:
            return False
        for blocks in shared:
            source = blocks[first]
            blocks[first] = pool.allocate()
            copies.append((source, blocks[first]))
            pool.release(source)
        for blocks in self.groups:
            for _ in range(missing):
                blocks.append(pool.allocate())
        self.writable = (held + missing) * self.block_size
        self._pack()
        return True

    def reserve_log(self, drafts: int) -> int:
        """Return how many of these drafts could be undone: all, since KV is simply overwritten."""
        return drafts

    def commit(self, computed: int, hashes: Sequence[bytes], keep_spare: bool = False) -> None:
        """Publish the blocks that `computed` tokens fill, and give back those no longer needed.

        With `keep_spare`, the blocks after those tokens stay, since a queued step writes them.
        """
        full = computed // self.block_size
        touched = -(-computed // self.block_size)  # includes a partly filled last block
        if keep_spare:
            touched = len(self.groups[0])
        for group, blocks in enumerate(self.groups):
            for index in range(self.published, full):
                blocks[index] = self.pool.publish(blocks[index], hashes[index], group, self.owner)
            while len(blocks) > touched:
                self.pool.release(blocks.pop())
            if (window := self.windows[group]) is not None:
                first = self._first_needed(self.published, window)
                for index in range(first, self._first_needed(full, window)):
                    self.pool.release(blocks[index])
                    blocks[index] = RELEASED
        self.published = full
        self.commit_at = (full + 1) * self.block_size
        self.writable = min(self.writable, touched * self.block_size)
        self._pack()

    def fork(self) -> Self:
        """Return a table that shares every block. The first to write gets a copy from `reserve`."""
        child = self._empty()
        child.groups = [blocks[:] for blocks in self.groups]
        child.packed = self.packed
        child.published = self.published
        child.owner = self.owner
        self.writable = 0
        for block in self._tail_first():
            self.pool.acquire(block)
        return child

    def release(self) -> None:
        """Release all blocks, last first, so that a prefix is evicted after its suffixes."""
        for block in self._tail_first():
            self.pool.release(block)
        self.groups = [array("i") for _ in self.windows]
        self.published = self.writable = self.commit_at = 0
        self._pack()

    def abandon(self, survivors: Sequence[Self]) -> None:
        """Release a beam that has ended. If other beams survive, no request will continue it."""
        self.release()

    def __len__(self) -> int:
        """Return how many blocks the table holds, in all groups."""
        return sum(len(blocks) - blocks.count(RELEASED) for blocks in self.groups)

    def _empty(self) -> Self:
        return type(self)(self.pool, self.block_size, self.windows)

    def _tail_first(self) -> list[int]:
        rows = zip(*map(reversed, self.groups), strict=True)
        return [block for row in rows for block in row if block != RELEASED]

    def _first_needed(self, count: int, window: int | None) -> int:
        """Return the oldest block that the token after `count` full blocks attends to."""
        if window is None:
            return 0
        return max(0, count * self.block_size - window + 1) // self.block_size

    def _block_map(self) -> BlockMap:
        return self.pool.published

    def _last_missing(self, hashes: Sequence[bytes], count: int, block_map: BlockMap) -> int | None:
        """Return a shorter length to try if a window lacks a block after `count`, or else None."""
        for published, window in zip(block_map, self.windows, strict=False):
            if window is not None:
                for index in reversed(range(self._first_needed(count, window), count)):
                    if hashes[index] not in published:
                        return index
        return None

    def _pack(self) -> None:
        self.packed = tuple(map(array.tobytes, self.groups))
