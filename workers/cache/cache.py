"""A runner's KV cache: its block pools, and the kind of block table that its model needs."""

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
    """The cache of a model whose layers all keep KV.

    A page is the content of one KV block or one snapshot of recurrent state. A page is published
    when it is listed under its hash, so that other requests can reuse it.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._changes = ChangeLog()
        self.blocks = BlockPool(capacity.blocks, len(capacity.windows), self._changes)
        self.pools = [self.blocks]  # indexed by `kind_of`: KV blocks, then any recurrent states
        # This has a dict from hash to block for each cache group. A recurrent cache appends one
        # more, from snapshot key to state slot.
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
        """Return an empty block table for a sequence of this tenant."""
        table = self._table()
        table.owner = Owner(tenant)
        return table

    def find(self, page: Page) -> int | None:
        """Return the block or state slot that holds a page, if any does."""
        return self.block_map[page[1]].get(page[0])

    def pool_of(self, page: Page) -> BlockPool:
        return self.pools[kind_of(page)]

    def clear(self, tenant: str | None = None) -> None:
        """Unpublish one tenant's pages, or all pages."""
        for pool in self.pools:
            pool.clear(tenant)

    def expect(self, key: Hashable, request: Request, hashes: Sequence[bytes]) -> None:
        """Register an unfinished request's prompt. Only a recurrent cache needs to know of it."""

    def forget(self, key: Hashable) -> None:
        """Unregister the prompt that `expect` was given with this key."""

    def _table(self) -> BlockTable:
        return BlockTable(self.blocks, self.capacity.block_size, self.capacity.windows)


class RecurrentCache(Cache):
    """The cache of a model with recurrent layers.

    A prefix can be reused only up to a snapshot of the recurrent state. Snapshots are large, so
    this class chooses which blocks of each prompt get one. Any request that computes such a block
    then takes the snapshot.
    """

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(capacity)
        self.states = StatePool(capacity.states, capacity.log_rows, self._changes)
        self.pools.append(self.states)
        self.block_map += self.states.published
        self._prompt_blocks: Counter[bytes] = Counter()  # the hashes of unfinished prompts
        # For each unfinished request: its prompt's hashes, and those at which it wants snapshots.
        self._prompts: dict[Hashable, tuple[Sequence[bytes], list[bytes]]] = {}

    def expect(self, key: Hashable, request: Request, hashes: Sequence[bytes]) -> None:
        depths = snapshot_depths(request, self.capacity.block_size) | {self._shared_depth(hashes)}
        wanted = [hashes[depth - 1] for depth in sorted(depths - {0}, reverse=True)]
        self._prompts[key] = hashes, wanted
        self._prompt_blocks.update(hashes)
        self.states.wanted.update(wanted)

    def forget(self, key: Hashable) -> None:
        hashes, wanted = self._prompts.pop(key)
        # The prompt's snapshots count as used now, however long the answer took.
        self.states.evict_last(wanted)
        _discount(self._prompt_blocks, hashes)
        _discount(self.states.wanted, wanted)

    def _table(self) -> RecurrentTable:
        capacity = self.capacity
        return RecurrentTable(self.blocks, capacity.block_size, capacity.windows, self.states)

    def _shared_depth(self, hashes: Sequence[bytes]) -> int:
        """Return how many leading blocks are also in a cached or an unfinished prompt."""
        cached = self.blocks.published[0]
        unfinished = self._prompt_blocks
        return bisect_left(hashes, True, key=lambda h: h not in cached and h not in unfinished)


def kind_of(page: Page) -> int:
    """Return 0 for a KV block and 1 for a recurrent state. Pages of one kind have one size."""
    return 1 if page[1] == STATES else 0


def make_cache(capacity: Capacity) -> Cache:
    return RecurrentCache(capacity) if capacity.states else Cache(capacity)


def _discount(counts: Counter[bytes], hashes: Iterable[bytes]) -> None:
    """Subtract one from the count of each hash, and drop the counts that reach zero."""
    for block_hash in hashes:
        remaining = counts.pop(block_hash) - 1
        if remaining:
            counts[block_hash] = remaining
