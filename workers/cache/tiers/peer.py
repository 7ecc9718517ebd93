"""The peer tier: the caches of other workers, and what this worker does for them in return.

This is the part on the engine's thread. The connections are in `workers/serving/links/peers.py`.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from ...common.protocol.events import PEER, TierStats
from ...common.protocol.peers import Fetch, Peer, Prefix
from ..pool import Page
from .copying import Read
from .loader import PrefixLoader
from .meter import Speed
from .tier import EndedRequest, Source, Tier
from .tier_set import Pins, TierSet
from .transfer import Transfer

LEASE_S = 10.0  # how long a prefill worker keeps a prompt's blocks for the worker that will decode
# A draining peer's prefixes may displace this fraction of the device's idle blocks.
_HAND_OVER_FRACTION = 0.25
_WARM_UP_FRACTION = 0.5  # a new worker fills at most this much of its device from its peers

ReadFromPeer = Callable[[Peer, Sequence[Page]], Read]


class _Lease(NamedTuple):
    """The pinned blocks of a prompt that was prefilled here for another worker."""

    pins: Pins
    ends_at_s: float


class PeerTier(Tier):
    """Reads from whichever worker the router names for a request. It has no block map.

    It also serves this worker's pages to peers, and moves recent conversations from a worker that
    is draining to those that stay, which is called a hand-over. A new worker's warm-up is a
    hand-over from workers that stay.
    """

    name = PEER
    reads_from_peers = True

    def __init__(
        self,
        tier_set: TierSet,
        loader: PrefixLoader,
        read: ReadFromPeer,
        speed: Speed,
        chunk_bytes: int,
    ) -> None:
        super().__init__()
        self.speed = speed
        self.chunk_bytes = chunk_bytes
        self.tier_set = tier_set
        self.leases: deque[_Lease] = deque()  # oldest first
        self._loader = loader
        self._read = read
        self._served_bytes = 0
        self._hand_overs: list[_HandOver] = []
        blocks_in_memory = sum([pools[0].size for pools in tier_set.pools_by_tier])
        self._recent = _RecentPrefixes(2 * blocks_in_memory)

    @property
    def stats(self) -> TierStats:
        return TierStats(stored_bytes=self._served_bytes)

    @property
    def busy(self) -> bool:
        return bool(self.leases or self._hand_overs)

    def source(self, fetch: Fetch | None) -> Source | None:
        return self._source_at(fetch.peer, fetch.blocks) if fetch else None

    def poll(self) -> None:
        while self.leases and self.leases[0].ends_at_s <= self.tier_set.clock():
            self.leases.popleft().pins.release()
        for hand_over in self._hand_overs[:]:
            hand_over.advance()
            if hand_over.finished.done():
                self._hand_overs.remove(hand_over)

    def on_request_end(self, ended: EndedRequest) -> None:
        if not ended.request.prefill_only:
            self._recent.add(ended.request.tenant.id, ended.hashes, ended.prompt_blocks)
            return
        cache = self.tier_set.cache
        pages = self.tier_set.probe.pages(ended.reusable_hashes)
        if pages and cache.find(pages[-1]) is not None:
            self.leases.append(_Lease(Pins(cache, pages), self.tier_set.clock() + LEASE_S))

    def release_blocks(self) -> bool:
        if not self.leases:
            return False
        self.leases.popleft().pins.release()
        return True

    def clear(self, tenant: str | None) -> None:
        for hand_over in self._hand_overs:
            hand_over.prefixes.clear()
        self._recent.clear(tenant)

    def serve(self, pages: Sequence[Page]) -> list[tuple[list[Page], Read]]:
        """Read for a peer as many of the leading pages as this worker has, in any tier."""
        chunks = list(self.tier_set.export(pages))
        self._served_bytes += sum([self.tier_set.size_of(chunk) for chunk, _ in chunks])
        fulfilled = [lease for lease in self.leases if lease.pins.pages[-1] in pages]
        for lease in fulfilled:
            self.leases.remove(lease)
            lease.pins.release()
        for chunk, _ in chunks:
            self._give_up(self._recent.pop_ending_in([key for key, _ in chunk]))
        return chunks

    def recent_prefixes(
        self, index: int, successors: int, max_blocks: int, shared_first: bool = False
    ) -> list[Prefix]:
        """Return one successor's part of the latest conversations that are cached, latest first.

        A successor is a worker that takes over from this one as it drains. The conversations are
        dealt out in turn to all `successors`, and `index` says which of them is asking. With
        `shared_first`, the prefixes that several conversations have in common come before them.
        """
        prefixes = []
        shared = self._recent.shared() if shared_first else []
        for prefix in shared + list(self._recent)[index::successors]:
            depth = self.tier_set.match(prefix.hashes, self.tier_set.block_maps)
            if 0 < depth <= max_blocks:
                prefixes.append(Prefix(prefix.tenant, prefix.hashes[:depth]))
                max_blocks -= depth
        return prefixes

    def spare_blocks(self) -> int:
        """Return the total length, in blocks, of the prefixes that this worker would take over."""
        cache = self.tier_set.cache
        empty = sum([pools[0].empty for pools in self.tier_set.pools_by_tier])
        displaceable = int(_HAND_OVER_FRACTION * cache.blocks.available)
        return max(empty, displaceable) // cache.full_attention_groups

    def warm_up_blocks(self) -> int:
        """Return the total length, in blocks, of the prefixes that a new worker would fetch."""
        cache = self.tier_set.cache
        return int(_WARM_UP_FRACTION * cache.blocks.size) // cache.full_attention_groups

    def take_over(self, peer: Peer, prefixes: Sequence[Prefix]) -> Future[None]:
        """Start to load a peer's prefixes. The future is done when that has ended."""
        hand_over = _HandOver(self._loader, self._source_at(peer), prefixes)
        self._hand_overs.append(hand_over)
        for prefix in reversed(prefixes):
            self._recent.add(prefix.tenant, prefix.hashes, len(prefix.hashes))
        return hand_over.finished

    def _give_up(self, hashes: Sequence[bytes]) -> None:
        """Have the blocks of a conversation that has moved to a peer evicted before all others.

        Its next turns will be at that peer, so the copy here would only displace useful blocks.
        """
        for pools in self.tier_set.pools_by_tier:
            pool = pools[0]
            for key in reversed(hashes):
                for published in pool.published:
                    if (block := published.get(key)) is not None:
                        pool.mark_useless(block)

    def _source_at(self, peer: Peer, promised_blocks: int = 0) -> Source:
        return Source(self, partial(self._read, peer), peer.worker_id, promised_blocks)


class _HandOver:
    """Loads a peer's prefixes one after another, and gives up if the peer stalls."""

    def __init__(self, loader: PrefixLoader, source: Source, prefixes: Sequence[Prefix]) -> None:
        self.finished: Future[None] = Future()
        self.finished.set_running_or_notify_cancel()  # so that it cannot be cancelled
        self.prefixes = deque(prefixes)  # those that have not been started
        self._loader = loader
        self._source = source
        self._transfer: Transfer | None = None

    def advance(self) -> None:
        """Start the next prefix that needs loading, unless one is in progress."""
        while self._transfer is None or self._transfer.over:
            stalled = self._transfer is not None and self._transfer.stalled
            if stalled or not self.prefixes:
                self.finished.set_result(None)
                return
            prefix = self.prefixes.popleft()
            self._transfer = self._loader.load_unrequested(
                self._source, prefix.hashes, prefix.tenant
            )


class _RecentPrefixes:
    """The block hashes of a worker's latest conversations. Iteration starts with the latest."""

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._blocks = 0
        # Oldest first. The key is the prompt's last block, which the next turn will contain too.
        self._prefixes: dict[bytes, Prefix] = {}

    def __iter__(self) -> Iterator[Prefix]:
        return reversed(self._prefixes.values())

    def add(self, tenant: str, hashes: Sequence[bytes], prompt_blocks: int) -> None:
        """Record a turn of a conversation, in place of its earlier turns."""
        for key in self._prefixes.keys() & hashes:
            self._remove(key)
        if hashes:
            self._prefixes[hashes[max(0, prompt_blocks - 1)]] = Prefix(tenant, hashes)
            self._blocks += len(hashes)
        while self._blocks > self._max_blocks:
            self._remove(next(iter(self._prefixes)))

    def shared(self) -> list[Prefix]:
        """Return the prefixes after which conversations part ways, the most used first."""
        found: dict[bytes, Prefix] = {}  # by their last blocks
        uses: Counter[bytes] = Counter()
        # In this order, each conversation is next to the one with which it has the most in common.
        for first, second in pairwise(sorted(self, key=lambda prefix: list(prefix.hashes))):
            if depth := _common_blocks(first.hashes, second.hashes):
                key = first.hashes[depth - 1]
                uses[key] += 1
                if key not in found:
                    found[key] = Prefix(first.tenant, first.hashes[:depth])
        return [found[key] for key, _ in uses.most_common()]

    def pop_ending_in(self, hashes: Sequence[bytes]) -> list[bytes]:
        """Forget each conversation whose last prompt ends in one of these blocks.

        Returns the hashes of their blocks, except those that another conversation has too.
        """
        own: list[bytes] = []
        for key in filter(self._prefixes.__contains__, hashes):
            leaving = self._prefixes[key].hashes
            self._remove(key)
            shared = max([_common_blocks(leaving, other.hashes) for other in self], default=0)
            own += leaving[shared:]
        return own

    def clear(self, tenant: str | None) -> None:
        for key, prefix in list(self._prefixes.items()):
            if tenant in (None, prefix.tenant):
                self._remove(key)

    def _remove(self, key: bytes) -> None:
        self._blocks -= len(self._prefixes.pop(key).hashes)


def _common_blocks(first: Sequence[bytes], second: Sequence[bytes]) -> int:
    """Return how many leading blocks two prefixes share. A hash covers all blocks before it."""
    depths = range(min(len(first), len(second)))
    return bisect_left(depths, True, key=lambda depth: first[depth] != second[depth])
