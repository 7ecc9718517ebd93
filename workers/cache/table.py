"""One sequence's blocks, in every cache group."""

from array import array
from collections.abc import Collection, Container, Sequence
from itertools import takewhile
from typing import Self

from .eviction import Owner
from .pool import NOBODY, BlockPool, Page

RELEASED = -1  # a table entry that has left its group's window

BlockMap = Sequence[Container[bytes]]
"""The hashes at hand in each cache group. Last, if the model has any, come the snapshots' keys."""


class BlockTable:
    __slots__ = (
        *("block_size", "pool", "windows"),
        *("commit_at", "groups", "owner", "packed", "published", "writable"),
    )

    def __init__(self, pool: BlockPool, block_size: int, windows: Sequence[int | None]) -> None:
        self.pool = pool
        self.block_size = block_size
        self.windows = windows
        self.owner = NOBODY  # of the blocks that it publishes
        self.groups = [array("i") for _ in windows]
        self.packed = (b"",) * len(windows)  # `groups` as a step carries them
        self.published = 0  # leading blocks that are full and hashed
        self.writable = 0  # writing up to this position needs no `reserve`
        self.commit_at = 0  # computing fewer tokens than this fills no block, and needs no `commit`

    def match(self, hashes: Sequence[bytes], block_map: BlockMap | None = None) -> int:
        """The most leading blocks that can be reused: every group needs its whole window."""
        count, block_map = len(hashes), block_map or self._block_map()
        for published, window in zip(block_map, self.windows, strict=False):
            if window is None:
                count = min(count, len(list(takewhile(published.__contains__, hashes))))
        while (missing := self._last_missing(hashes, count, block_map)) is not None:
            count = missing
        return count

    def pages(self, hashes: Sequence[bytes]) -> list[Page]:
        """All that a hit on these blocks needs, in the order of their tokens."""
        firsts = list(enumerate(self._first_needed(len(hashes), each) for each in self.windows))
        return [(h, group) for at, h in enumerate(hashes) for group, first in firsts if at >= first]

    def awaits(self, hashes: Sequence[bytes], computing: Collection[bytes | None]) -> bool:
        """Whether to wait for those who are `computing` blocks, given the hashes that missed."""
        return bool(hashes) and hashes[0] in computing

    def adopt(self, hashes: Sequence[bytes]) -> None:
        """Start an empty table from blocks that `match` found."""
        for blocks, published, window in zip(
            self.groups, self.pool.published, self.windows, strict=True
        ):
            first = self._first_needed(len(hashes), window)
            blocks.extend([RELEASED] * first + [published[h] for h in hashes[first:]])
            # Not a prefix that many share, but one that a single request has left.
            if self.pool.reuse(blocks[first:]):
                self.owner = Owner(self.owner.tenant, returning=True)
        self.published = len(hashes)
        self._pack()

    def reserve(self, start: int, end: int, copies: list[tuple[int, int]]) -> bool:
        """Make positions `start:end` writable in all groups, or change nothing and say so."""
        pool, first = self.pool, start // self.block_size
        held = len(self.groups[0])
        missing = max(0, -(-end // self.block_size) - held)
        shared = [b for b in self.groups if not pool.is_writable(b[first])] if first < held else ()
        if missing * len(self.groups) + len(shared) > pool.available:
            return False
        for blocks in shared:
            source, blocks[first] = blocks[first], pool.allocate()
            copies.append((source, blocks[first]))
            pool.release(source)
        for blocks in self.groups:
            for _ in range(missing):
                blocks.append(pool.allocate())
        self.writable = (held + missing) * self.block_size
        self._pack()
        return True

    def reserve_log(self, drafts: int) -> int:
        """How many of these drafts could be taken back. KV is simply overwritten."""
        return drafts

    def commit(self, computed: int, hashes: Sequence[bytes]) -> None:
        """Publish the blocks that `computed` tokens fill, and give back those no longer needed."""
        full, touched = computed // self.block_size, -(-computed // self.block_size)
        for group, blocks in enumerate(self.groups):
            for at in range(self.published, full):
                blocks[at] = self.pool.publish(blocks[at], hashes[at], group, self.owner)
            while len(blocks) > touched:
                self.pool.release(blocks.pop())
            if (window := self.windows[group]) is not None:
                first = self._first_needed(self.published, window)
                for at in range(first, self._first_needed(full, window)):
                    self.pool.release(blocks[at])
                    blocks[at] = RELEASED
        self.published, self.commit_at = full, (full + 1) * self.block_size
        self.writable = min(self.writable, touched * self.block_size)
        self._pack()

    def fork(self) -> Self:
        """Share every block. Whichever table writes first gets a copy from `reserve`."""
        twin = self._empty()
        twin.groups = [blocks[:] for blocks in self.groups]
        twin.packed, twin.published, twin.owner = self.packed, self.published, self.owner
        self.writable = 0
        for block in self._tail_first():
            self.pool.acquire(block)
        return twin

    def release(self) -> None:
        """Tail first, so that a prefix outlives its suffixes."""
        for block in self._tail_first():
            self.pool.release(block)
        self.groups = [array("i") for _ in self.windows]
        self.published = self.writable = self.commit_at = 0
        self._pack()

    def abandon(self, survivors: Sequence[Self]) -> None:
        """Release a beam. If others survive it, no request will go on from its tokens."""
        self.release()

    def __len__(self) -> int:
        """Blocks held, in all groups."""
        return sum(len(blocks) - blocks.count(RELEASED) for blocks in self.groups)

    def _empty(self) -> Self:
        return type(self)(self.pool, self.block_size, self.windows)

    def _tail_first(self) -> list[int]:
        rows = zip(*map(reversed, self.groups), strict=True)
        return [block for row in rows for block in row if block != RELEASED]

    def _first_needed(self, count: int, window: int | None) -> int:
        """The oldest block that the token after `count` full blocks attends to."""
        if window is None:
            return 0
        return max(0, count * self.block_size - window + 1) // self.block_size

    def _block_map(self) -> BlockMap:
        return self.pool.published

    def _last_missing(self, hashes: Sequence[bytes], count: int, block_map: BlockMap) -> int | None:
        for published, window in zip(block_map, self.windows, strict=False):
            if window is not None:
                for at in reversed(range(self._first_needed(count, window), count)):
                    if hashes[at] not in published:
                        return at
        return None

    def _pack(self) -> None:
        self.packed = tuple(map(array.tobytes, self.groups))
