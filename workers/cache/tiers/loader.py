"""Decides, for each waiting request, whether to load its prefix and from where."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, takewhile
from operator import is_not

from ...common.protocol.events import DISK, HOST, PEER, Rates
from ...common.protocol.peers import Peer
from ...common.protocol.requests import Request
from ..pool import Page
from ..table import BlockTable
from .copying import Source, chunks
from .meter import TierMeter
from .tier_set import DEVICE, TierSet
from .transfer import Chunk, Transfer

PATIENCE_S = 1.0, 10.0  # a silent source gets as long as computing would take, within these
REST_S = 10.0  # for so long after a stall, nothing is asked of that source
_MOST_TRANSFERS = 4  # for one prefix of a request, whose pages may be evicted before it starts
_HOST_CHUNK_BYTES = 128 << 20

Route = list[tuple[str, list[Page]]]
"""The pages that the device lacks, as runs from one tier."""


@dataclass(slots=True, eq=False)
class LoadRequest:
    """An unfinished request."""

    request: Request
    table: BlockTable
    all_hashes: Sequence[bytes]  # of its first sequence
    hashes: Sequence[bytes]  # that it may reuse
    needed: int = 0  # blocks, to start
    depth: int = 0  # blocks that it last expected to reuse
    loaded_s: float = 0.0
    transfer: Transfer | None = None
    transfers: int = 0
    failed: set[str] = field(default_factory=set)  # tiers


class PrefixLoader:
    """A transfer begins only if all of its request's blocks fit, and reserves those it lacks."""

    def __init__(
        self,
        places: TierSet,
        meters: dict[str, TierMeter],
        rates: Callable[[], Rates],
        clock: Callable[[], float],
    ) -> None:
        self.claims: dict[Hashable, LoadRequest] = {}
        self.transfers: dict[Transfer, LoadRequest | None] = {}  # oldest first
        self.source_at: Callable[[Peer], Source] | None = None
        self.disk_is_clearing = False
        self._places, self._meters, self._rates, self._clock = places, meters, rates, clock
        self._arrivals: deque[LoadRequest] = deque()  # whose prefixes have not been looked for
        self._resting: dict[tuple[str, str], float] = {}  # until when, by tier and name

    @property
    def reserved(self) -> int:
        """Blocks that count as available, and that waiting requests have been promised."""
        return sum(
            max(0, claim.needed - len(transfer.pins.blocks))
            for transfer, claim in self.transfers.items()
            if claim and not transfer.stopped
        )

    def expect(self, key: Hashable, claim: LoadRequest) -> int:
        self.claims[key], claim.needed = claim, self._needed(claim.request, claim.hashes)
        hits = claim.table.match(claim.hashes)
        claim.depth = self._choose(claim, hits)[0]
        if claim.depth > hits:
            self._arrivals.append(claim)
        return claim.depth

    def forget(self, key: Hashable) -> LoadRequest:
        claim = self.claims.pop(key)
        if claim.transfer:
            claim.transfer.stop()
        if claim in self._arrivals:
            self._arrivals.remove(claim)
        return claim

    def holds_back(self, key: Hashable, hashes: Sequence[bytes], hits: int) -> bool:
        claim = self.claims[key]
        if claim in self._arrivals:
            self._arrivals.remove(claim)
        if len(hashes) != len(claim.hashes):  # it was preempted
            claim.hashes, claim.needed = hashes, self._needed(claim.request, hashes)
            claim.transfers, claim.depth = 0, self._choose(claim, hits)[0]
        return bool(claim.transfer) or (self._fits(claim, hits) and self._begin(claim, hits))

    def poll(self) -> None:
        self._prefetch()
        for transfer, claim in list(self.transfers.items()):
            others = sum([each.buffered_bytes for each in self.transfers if each is not transfer])
            transfer.advance(others)
            if not transfer.over:
                continue
            del self.transfers[transfer]
            if transfer.failed and transfer.stalled:
                now_s, source = self._clock(), transfer.failed
                self._resting = {key: end for key, end in self._resting.items() if end > now_s}
                self._resting[source.tier, source.name] = now_s + REST_S
            if claim:
                claim.transfer = None
                claim.loaded_s += self._clock() - transfer.began_s
                claim.failed.update([transfer.failed.tier] if transfer.failed else [])

    def take_over(self, peer: Peer, hashes: Sequence[bytes], tenant: str) -> Transfer | None:
        """Fetch a prefix that no request has asked for."""
        pages, sources = self._places.probe.pages(hashes), self._sources(peer)
        tier_of = self._places.nearest(list(self._places.block_map))
        route = [(PEER, [page for page in pages if not tier_of(page)])]
        room = self._places.cache.blocks.available - self.reserved
        if PEER not in sources or not route[0][1] or len(pages) > room:
            return None
        transfer = self._transfer(pages, route, sources, tenant, PATIENCE_S[1])
        self.transfers[transfer] = None
        return transfer

    def _prefetch(self) -> None:
        """Load while a request queues, if all those before it have room too."""
        while self._arrivals:
            claim = self._arrivals[0]
            earlier = takewhile(partial(is_not, claim), self.claims.values())
            ahead = self._lacking(other for other in earlier if not other.transfer)
            if not self._fits(claim, len(claim.hashes), ahead):
                return
            hits = self._places.probe.match(claim.hashes)
            if not self._fits(claim, hits, ahead):
                return
            self._begin(self._arrivals.popleft(), hits)

    def _lacking(self, claims: Iterable[LoadRequest]) -> int:
        groups = len(self._places.probe.windows)
        return sum([max(0, claim.needed - groups * claim.table.published) for claim in claims])

    def _fits(self, claim: LoadRequest, hits: int, ahead: int = 0) -> bool:
        """With luck: if others hold all of its hit."""
        lacking = claim.needed - hits * len(self._places.probe.windows)
        return lacking + ahead <= self._places.cache.blocks.available - self.reserved

    def _begin(self, claim: LoadRequest, hits: int) -> bool:
        """Say whether the request should wait, be it for its own transfer or for another's."""
        places, cache = self._places, self._places.cache
        depth, route, sources = self._choose(claim, hits)
        claim.depth = depth = hits if claim.transfers == _MOST_TRANSFERS else depth
        if depth == hits:
            return False
        if any(not each.missing.isdisjoint(run) for each in self.transfers for _, run in route):
            return True
        pages, references = places.probe.pages(claim.hashes[:depth]), cache.blocks.references
        found = [cache.find(page) for page in pages if page[1] >= 0]
        shared = sum([block is not None and references[block] > 0 for block in found])
        if claim.needed - shared > cache.blocks.available - self.reserved:
            return False
        patience_s = min(max(self._compute_s(hits, depth), PATIENCE_S[0]), PATIENCE_S[1])
        claim.transfer = self._transfer(pages, route, sources, claim.request.tenant.id, patience_s)
        claim.transfers += 1
        self.transfers[claim.transfer] = claim
        return True

    def _choose(self, claim: LoadRequest, hits: int) -> tuple[int, Route, dict[str, Source]]:
        """How many blocks to reuse so that the prompt is ready soonest, and from where."""
        places, hashes, fetch = self._places, claim.hashes, claim.request.fetch
        best: tuple[int, Route] = hits, []
        if hits == len(hashes) or not (fetch or len(places.block_map) > 1):
            return *best, {}
        sources = self._sources(fetch.peer if fetch else None)
        tiers, most_saved_s, reach = [DEVICE], 0.0, hits
        for tier in [tier for tier in sources if tier not in claim.failed]:
            if tier == PEER and fetch:
                depth = min(fetch.blocks, len(hashes))
            else:
                tiers.append(tier)
                depth = places.match(hashes, tiers)
            if depth > reach:
                route, reach = self._route(hashes[:depth], tiers), depth
                if (saved_s := self._compute_s(hits, depth) - self._load_s(route)) > most_saved_s:
                    best, most_saved_s = (depth, route), saved_s
        return *best, sources

    def _route(self, hashes: Sequence[bytes], tiers: Sequence[str]) -> Route:
        runs = groupby(self._places.probe.pages(hashes), self._places.nearest(tiers))
        return [(tier or PEER, list(run)) for tier, run in runs if tier != DEVICE]

    def _sources(self, peer: Peer | None) -> dict[str, Source]:
        """Those that can be asked now, nearest first."""
        places, sources = self._places, []
        if HOST in places.block_map:
            places.save_evicted()
            sources.append(Source(HOST, places.host.read, _HOST_CHUNK_BYTES))
        if places.disk and not self.disk_is_clearing:
            sources.append(Source(DISK, places.disk.store.read, places.disk.store.chunk_bytes))
        if peer and self.source_at:
            sources.append(self.source_at(peer))
        now_s = self._clock()
        return {s.tier: s for s in sources if self._resting.get((s.tier, s.name), now_s) <= now_s}

    def _transfer(
        self,
        pages: list[Page],
        route: Route,
        sources: dict[str, Source],
        tenant: str,
        patience_s: float,
    ) -> Transfer:
        parts = [
            Chunk(sources[tier], chunk)
            for tier, run in route
            for chunk in chunks(run, self._places.copier.page_bytes, sources[tier].chunk_bytes)
        ]
        return Transfer(self._places, self._meters, self._clock, pages, parts, tenant, patience_s)

    def _load_s(self, route: Route) -> float:
        sizes: dict[str, int] = {}
        for tier, run in route:  # only a prefix's last page can be of another kind
            size = self._places.size_of(run[:-1]) + self._places.size_of(run[-1:])
            sizes[tier] = sizes.get(tier, 0) + size
        return sum([self._meters[tier].seconds(size) for tier, size in sizes.items()])

    def _compute_s(self, first: int, end: int) -> float:
        size, rates = self._places.probe.block_size, self._rates()
        tokens = (end - first) * size
        return tokens * (rates.token_s + rates.pair_s * (first + end) * size / 2)

    def _needed(self, request: Request, hashes: Sequence[bytes]) -> int:
        capacity, prompt = self._places.cache.capacity, len(request.prompt)
        answered = max(0, len(hashes) * capacity.block_size + 1 - prompt)
        sequences = request.num_sequences if answered else 1
        return min(capacity.blocks_needed(prompt, answered, sequences), capacity.blocks)
