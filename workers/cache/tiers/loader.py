"""Decides, for each waiting request, whether to load its prefix and from which tiers."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ...common.costs import prefill_seconds, seconds_saved_by_loading
from ...common.protocol.events import Rates
from ...common.protocol.requests import Request
from ..pool import STATES, Page
from ..table import BlockTable
from .tier import Source
from .tier_set import DEVICE, TierSet
from .transfer import Route, Transfer

# A silent source is given as long as computing the prefix would take, within these bounds.
PATIENCE_S = 1.0, 10.0
REST_S = 10.0  # after a source has stalled, nothing is asked of it for this long
# Loaded pages may be evicted before their request starts. It loads them at most this many times.
_MAX_TRANSFERS = 4


@dataclass(slots=True, eq=False)
class LoadRequest:
    """What the loader knows of one unfinished request."""

    request: Request
    table: BlockTable  # of its first sequence
    all_hashes: Sequence[bytes]  # of its first sequence; the list grows with the answer
    hashes: Sequence[bytes]  # of the blocks that it may reuse
    needed_blocks: int = 0  # the device blocks that it needs in order to start
    expected_blocks: int = 0  # how many blocks it would reuse, as last estimated
    loaded_s: float = 0.0  # the time that its transfers have taken
    transfer: Transfer | None = None  # the one in progress
    transfer_count: int = 0
    failed_tiers: set[str] = field(default_factory=set)  # it does not try these again


class PrefixLoader:
    """Starts and advances transfers.

    A transfer begins only if all the blocks of its request fit on the device. Those that the
    transfer has not yet allocated are reserved, so that admission gives them to no other request.
    """

    def __init__(
        self, tier_set: TierSet, rates: Callable[[], Rates], poll_soon: Callable[[], None]
    ) -> None:
        self.requests: dict[Hashable, LoadRequest] = {}  # in order of arrival
        # Each transfer in progress, oldest first, with its request if it has one.
        self.transfers: dict[Transfer, LoadRequest | None] = {}
        self._tier_set = tier_set
        self._cache = tier_set.cache
        self._rates = rates
        self._poll_soon = poll_soon
        self._to_prefetch: deque[LoadRequest] = deque()  # new requests with something to load
        self._resting_until_s: dict[tuple[str, str], float] = {}  # by tier name and source name

    @property
    def reserved(self) -> int:
        """How many of the available device blocks are promised to requests that are loading."""
        reserved = 0
        for transfer, load in self.transfers.items():
            if load and not transfer.stopped:
                reserved += max(0, load.needed_blocks - len(transfer.pins.blocks))
        return reserved

    def add(self, key: Hashable, load: LoadRequest) -> int:
        """Register a request, and return how many blocks it should reuse."""
        self.requests[key] = load
        hits = load.table.match(load.hashes)
        self._estimate(load, hits)
        if load.expected_blocks > hits:
            self._to_prefetch.append(load)
        return load.expected_blocks

    def remove(self, key: Hashable) -> LoadRequest:
        """Unregister a request, and stop its transfer."""
        load = self.requests.pop(key)
        if load.transfer:
            load.transfer.stop()
        if load in self._to_prefetch:
            self._to_prefetch.remove(load)
        return load

    def must_wait_for_load(self, key: Hashable, hashes: Sequence[bytes], hits: int) -> bool:
        """Return whether a request should wait for a transfer, and begin one if it saves time.

        The request may reuse the blocks with these `hashes`, and the device has the first `hits`.
        """
        load = self.requests[key]
        if load in self._to_prefetch:
            self._to_prefetch.remove(load)
        if len(hashes) != len(load.hashes):  # it was preempted, and may reuse its answer's blocks
            load.hashes = hashes
            load.transfer_count = 0
            self._estimate(load, hits)
        if load.transfer:
            return True
        waits = self._may_fit(load, hits) and self._begin(load, hits)
        if load.transfer:
            self._poll_soon()  # the new transfer starts its reads at the next poll
        return waits

    def poll(self) -> None:
        """Begin transfers for queued requests, advance all transfers, and drop those that end."""
        self._prefetch()
        for transfer in list(self.transfers):
            others = [other for other in self.transfers if other is not transfer]
            transfer.advance(sum([other.buffered_bytes for other in others]))
            if transfer.over:
                self._finish(transfer)

    def stop_newest_transfer(self) -> bool:
        """Stop the newest transfer that pins device blocks. Return whether there was one."""
        for transfer in reversed(self.transfers):
            if transfer.pins.blocks:
                transfer.stop()
                return True
        return False

    def load_unrequested(
        self, source: Source, hashes: Sequence[bytes], tenant: str
    ) -> Transfer | None:
        """Begin to load a prefix that no request waits for, if it is missing here and fits."""
        tier_set = self._tier_set
        pages = tier_set.probe.pages(hashes)
        tier_of = tier_set.nearest(tier_set.block_maps)
        missing = [page for page in pages if tier_of(page) is None]
        if not missing or len(pages) > self._free_blocks() or self._is_resting(source):
            return None
        transfer = Transfer(tier_set, pages, [(source, missing)], tenant, PATIENCE_S[1])
        self.transfers[transfer] = None
        return transfer

    def _estimate(self, load: LoadRequest, hits: int) -> None:
        """Work out how many blocks a request needs, and how many of them it would reuse."""
        capacity = self._cache.capacity
        prompt_tokens = len(load.request.prompt)
        answer_tokens = max(0, len(load.hashes) * capacity.block_size + 1 - prompt_tokens)
        sequences = load.request.num_sequences if answer_tokens else 1
        needed = capacity.blocks_needed(prompt_tokens, answer_tokens, sequences)
        load.needed_blocks = min(needed, capacity.blocks)
        load.expected_blocks, _ = self._choose(load, hits)

    def _prefetch(self) -> None:
        """Load for requests that are still queued, as long as all earlier requests fit too."""
        while self._to_prefetch:
            load = self._to_prefetch[0]
            blocks_ahead = self._blocks_needed_before(load)
            if not self._may_fit(load, len(load.hashes), blocks_ahead):  # avoids the match below
                return
            hits = self._tier_set.probe.match(load.hashes)
            if not self._may_fit(load, hits, blocks_ahead):
                return
            self._begin(self._to_prefetch.popleft(), hits)

    def _blocks_needed_before(self, load: LoadRequest) -> int:
        """Return the blocks that earlier requests still need, besides those that are reserved."""
        groups = len(self._cache.capacity.windows)
        blocks = 0
        for earlier in self.requests.values():
            if earlier is load:
                break
            if not earlier.transfer:
                blocks += max(0, earlier.needed_blocks - groups * earlier.table.published)
        return blocks

    def _free_blocks(self) -> int:
        return self._cache.blocks.available - self.reserved

    def _may_fit(self, load: LoadRequest, hits: int, blocks_ahead: int = 0) -> bool:
        """Return whether a request fits, assuming that running requests already hold its hits."""
        new_blocks = load.needed_blocks - hits * len(self._cache.capacity.windows)
        return new_blocks + blocks_ahead <= self._free_blocks()

    def _begin(self, load: LoadRequest, hits: int) -> bool:
        """Begin a transfer if one pays and fits.

        Return whether the request should wait, either for that transfer or for another request's
        that is bringing the same pages.
        """
        depth, route = self._choose(load, hits)
        if load.transfer_count == _MAX_TRANSFERS:
            depth = hits
        load.expected_blocks = depth
        if depth == hits:
            return False
        for transfer in self.transfers:
            if any(not transfer.missing.isdisjoint(run) for _, run in route):
                return True
        pages = self._tier_set.probe.pages(load.hashes[:depth])
        if load.needed_blocks - self._count_referenced(pages) > self._free_blocks():
            return False
        block_size = self._cache.capacity.block_size
        compute_s = prefill_seconds(self._rates(), hits * block_size, depth * block_size)
        patience_s = min(max(compute_s, PATIENCE_S[0]), PATIENCE_S[1])
        load.transfer = Transfer(self._tier_set, pages, route, load.request.tenant.id, patience_s)
        load.transfer_count += 1
        self.transfers[load.transfer] = load
        return True

    def _count_referenced(self, pages: Sequence[Page]) -> int:
        """Return how many of these pages are KV blocks that are already in use on the device."""
        pool = self._cache.blocks
        blocks = [pool.find(page) for page in pages if page[1] != STATES]
        return len([block for block in blocks if block is not None and pool.references[block]])

    def _finish(self, transfer: Transfer) -> None:
        load = self.transfers.pop(transfer)
        now_s = self._tier_set.clock()
        failed = transfer.failed_source
        if failed and transfer.stalled:
            resting = {key: end_s for key, end_s in self._resting_until_s.items() if end_s > now_s}
            resting[failed.tier.name, failed.name] = now_s + REST_S
            self._resting_until_s = resting
        if load is None:
            self._poll_soon()  # the tier that asked for it may have another prefix to load
            return
        load.transfer = None
        load.loaded_s += now_s - transfer.began_s
        if failed:
            load.failed_tiers.add(failed.tier.name)

    def _is_resting(self, source: Source) -> bool:
        end_s = self._resting_until_s.get((source.tier.name, source.name))
        return end_s is not None and self._tier_set.clock() < end_s

    def _choose(self, load: LoadRequest, hits: int) -> tuple[int, Route]:
        """Return how many blocks to reuse so that the prompt is ready soonest, and their route.

        Each tier that makes the prefix longer, together with the nearer tiers, is a candidate.
        """
        hashes = load.hashes
        best: tuple[int, Route] = hits, []
        if hits == len(hashes):
            return best
        block_size = self._cache.capacity.block_size
        listed: dict[str, Source] = {}  # the sources so far whose tiers have block maps
        best_saved_s = 0.0
        deepest = hits
        for source in self._tier_set.sources(load.request.fetch):
            if source.tier.name in load.failed_tiers or self._is_resting(source):
                continue
            if source.tier.block_map:
                listed[source.tier.name] = source
                depth = self._tier_set.match(hashes, [DEVICE, *listed])
            else:
                depth = min(source.promised_blocks, len(hashes))
            if depth <= deepest:
                continue
            deepest = depth
            route = self._route(hashes[:depth], listed, source)
            saved_s = seconds_saved_by_loading(
                self._rates(), hits * block_size, depth * block_size, self._load_seconds(route)
            )
            if saved_s > best_saved_s:
                best = depth, route
                best_saved_s = saved_s
        return best

    def _route(
        self, hashes: Sequence[bytes], listed: Mapping[str, Source], farthest: Source
    ) -> Route:
        """Return the source of each page that the device lacks.

        That is the nearest of the `listed` tiers that holds the page, or else `farthest`.
        """
        tier_of = self._tier_set.nearest([DEVICE, *listed])
        route: Route = []
        for name, run in groupby(self._tier_set.probe.pages(hashes), tier_of):
            if name != DEVICE:
                route.append((listed[name] if name else farthest, list(run)))
        return route

    def _load_seconds(self, route: Route) -> float:
        size_of = self._tier_set.size_of
        bytes_by_tier: Counter[str] = Counter()
        for source, run in route:
            # Only the last page of a prefix can be a recurrent state, which has another size.
            bytes_by_tier[source.tier.name] += size_of(run[:-1]) + size_of(run[-1:])
        meters = self._tier_set.meters
        return sum([meters[name].seconds(size) for name, size in bytes_by_tier.items()])
