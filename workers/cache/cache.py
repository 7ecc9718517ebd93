"""A runner's pools, and tables of the kind that its model needs."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, MutableSequence, Sequence

from ..common.protocol.requests import Request
from ..common.protocol.snapshots import snapshot_depths
from ..common.protocol.worker_info import Capacity
from .changes import ChangeLog
from .eviction import Owner
from .pool import STATES, BlockPool, Page
from .recurrent import RecurrentTable
from .states import StatePool
from .table import BlockTable


class Cache:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity, self._changes = capacity, ChangeLog()
        self.blocks = BlockPool(capacity.blocks, len(capacity.windows), self._changes)
        self.pools = [self.blocks]  # by kind: blocks, and then any states
        self.block_map = list(self.blocks.published)

    @property
    def full_attention_groups(self) -> int:
        """How many cache groups need more blocks as a prefix grows, counted as at least 1."""
        return self.capacity.windows.count(None) or 1

    def subscribe(self, queue: MutableSequence[Page]) -> None:
        """Append each newly published page that is worth storing to `queue`, from now on."""
        for pool in self.pools:
            pool.subscribers.append(queue)

    def table(self, tenant: str = "") -> BlockTable:
        table = self._table()
        table.owner = Owner(tenant)
        return table

    def find(self, page: Page) -> int | None:
        """The block or slot that holds it."""
        return self.block_map[page[1]].get(page[0])

    def pool_of(self, page: Page) -> BlockPool:
        return self.pools[kind_of(page)]

    def clear(self, tenant: str | None = None) -> None:
        for pool in self.pools:
            pool.clear(tenant)

    def expect(self, owner: Hashable, request: Request, hashes: Sequence[bytes]) -> None:
        """Tell of a prompt, until `forget`. KV needs no notice, since every block is kept."""

    def forget(self, owner: Hashable) -> None:
        pass

    def _table(self) -> BlockTable:
        return BlockTable(self.blocks, self.capacity.block_size, self.capacity.windows)


class RecurrentCache(Cache):
    """Snapshots are dear, so it chooses the blocks that get one from whoever computes them."""

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self.states = StatePool(capacity.states, capacity.log_rows, self._changes)
        self.pools.append(self.states)
        self.block_map += self.states.published
        self._prompt_blocks: Counter[bytes] = Counter()
        self._prompts: dict[Hashable, tuple[Sequence[bytes], list[bytes]]] = {}

    def expect(self, owner: Hashable, request: Request, hashes: Sequence[bytes]) -> None:
        depths = snapshot_depths(request, self.capacity.block_size) | {self._parting(hashes)}
        wanted = [hashes[depth - 1] for depth in sorted(depths - {0}, reverse=True)]
        self._prompts[owner] = hashes, wanted
        self._prompt_blocks.update(hashes)
        self.states.wanted.update(wanted)

    def forget(self, owner: Hashable) -> None:
        hashes, wanted = self._prompts.pop(owner)
        self.states.evict_last(wanted)  # they are as fresh as the answer, however long that took
        _discount(self._prompt_blocks, hashes)
        _discount(self.states.wanted, wanted)

    def _table(self) -> RecurrentTable:
        size, windows = self.capacity.block_size, self.capacity.windows
        return RecurrentTable(self.blocks, size, windows, self.states)

    def _parting(self, hashes: Sequence[bytes]) -> int:
        """How many leading blocks another prompt has too, be it cached or unfinished."""
        cached, unfinished = self.blocks.published[0], self._prompt_blocks
        return bisect_left(hashes, True, key=lambda h: h not in cached and h not in unfinished)


def kind_of(page: Page) -> int:
    """0 for a block, and 1 for a state. Pages of one kind have one size."""
    return int(page[1] == STATES)


def make_cache(capacity: Capacity) -> Cache:
    return RecurrentCache(capacity) if capacity.states else Cache(capacity)


def _discount(counts: Counter[bytes], hashes: Iterable[bytes]) -> None:
    for block_hash in hashes:
        if others := counts.pop(block_hash) - 1:
            counts[block_hash] = others
