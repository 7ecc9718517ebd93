"""A runner's pools, and tables of the kind that its model needs."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from ..protocol.card import Capacity
from ..protocol.requests import Request
from ..protocol.snapshots import snapshot_depths
from .changes import ChangeLog
from .pool import BlockPool
from .recurrent import RecurrentTable
from .states import StatePool
from .table import BlockTable


class Cache:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity, self._changes = capacity, ChangeLog()
        self.blocks = BlockPool(capacity.blocks, len(capacity.windows), self._changes)

    def table(self) -> BlockTable:
        return BlockTable(self.blocks, self._capacity.block_size, self._capacity.windows)

    def expect(self, owner: Hashable, request: Request, hashes: Sequence[bytes]) -> None:
        """Tell of a prompt, until `forget`. KV needs no notice, since every block is kept."""

    def forget(self, owner: Hashable) -> None:
        pass


class RecurrentCache(Cache):
    """Snapshots are dear, so it chooses the blocks that get one from whoever computes them."""

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self.states = StatePool(capacity.states, capacity.log_rows, self._changes)
        self._prompt_blocks: Counter[bytes] = Counter()
        self._prompts: dict[Hashable, tuple[Sequence[bytes], list[bytes]]] = {}

    def table(self) -> RecurrentTable:
        size, windows = self._capacity.block_size, self._capacity.windows
        return RecurrentTable(self.blocks, size, windows, self.states)

    def expect(self, owner: Hashable, request: Request, hashes: Sequence[bytes]) -> None:
        depths = snapshot_depths(request, self._capacity.block_size) | {self._parting(hashes)}
        wanted = [hashes[depth - 1] for depth in sorted(depths - {0}, reverse=True)]
        self._prompts[owner] = hashes, wanted
        self._prompt_blocks.update(hashes)
        self.states.wanted.update(wanted)

    def forget(self, owner: Hashable) -> None:
        hashes, wanted = self._prompts.pop(owner)
        self.states.evict_last(wanted)  # they are as fresh as the answer, however long that took
        _discount(self._prompt_blocks, hashes)
        _discount(self.states.wanted, wanted)

    def _parting(self, hashes: Sequence[bytes]) -> int:
        """How many leading blocks another prompt has too, be it cached or unfinished."""
        cached, unfinished = self.blocks.published[0], self._prompt_blocks
        return bisect_left(hashes, True, key=lambda h: h not in cached and h not in unfinished)


def make_cache(capacity: Capacity) -> Cache:
    return RecurrentCache(capacity) if capacity.states else Cache(capacity)


def _discount(counts: Counter[bytes], hashes: Iterable[bytes]) -> None:
    for block_hash in hashes:
        if others := counts.pop(block_hash) - 1:
            counts[block_hash] = others
