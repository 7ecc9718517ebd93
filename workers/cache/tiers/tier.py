"""The interface of a tier: somewhere beyond the device that KV can be loaded from.

To add a tier, subclass `Tier` in a file of its own, and add a row to `TIER_BUILDERS` in
`workers/building/tiers.py`. Loading, failure handling, metrics and routing need no change.
"""

# ruff: noqa: B027 (the hooks are optional, so they are empty and not abstract)

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ...common.protocol.events import TierStats
from ...common.protocol.peers import Fetch
from ...common.protocol.requests import Request
from ..changes import ChangeLog
from ..pool import BlockPool, EvictedPage, Page
from ..table import BlockMap
from .copying import Read
from .meter import Speed


class Source(NamedTuple):
    """Where one request can read pages from: a local tier, or one worker of the peer tier."""

    tier: "Tier"
    read: Callable[[Sequence[Page]], Read]
    name: str = ""  # tells the sources of one tier apart
    # For a tier without a block map, this is how many of the prompt's leading blocks the source is
    # expected to have.
    promised_blocks: int = 0


class EndedRequest(NamedTuple):
    """A request that has finished or was cancelled, and has released its blocks."""

    request: Request
    hashes: Sequence[bytes]  # of the first sequence's full blocks, the answer's included
    reusable_hashes: Sequence[bytes]  # of the blocks that it was allowed to take from the cache
    prompt_blocks: int  # how many blocks the same prompt could reuse


class Tier(ABC):
    """A store of pages. Only `clear` and a way to read are required; the other methods are hooks.

    The engine's thread calls every method between steps, so none may block. A tier that works on
    another thread calls `TierSet.wake` when it has something for `poll` to find.
    """

    name: str  # labels the tier in reports, metrics and logs
    speed: Speed  # assumed until loads have been measured
    chunk_bytes: int  # the most that one read should ask for

    # Whether reads are views of host memory that the tier keeps. Such reads are made as soon as a
    # load starts, so that they pin their pages, and they count against no limit on buffered bytes.
    reads_in_place = False
    reads_from_peers = False  # whether it reads from the worker that a router's `Fetch` names
    saves_evicted = False  # whether the tier wants `on_evicted` to be called

    # The hashes that the tier holds, laid out like `Cache.block_map`. A tier that cannot list its
    # pages leaves this empty, and its `source` promises a number of blocks instead.
    block_map: BlockMap = ()
    pools: Sequence[BlockPool] = ()  # by kind, if the tier keeps its pages in slots of host memory

    def __init__(self) -> None:
        self.changes = ChangeLog()  # of `block_map`, for the routers

    @property
    def stats(self) -> TierStats:
        """The tier's size, and what it has stored and evicted. Any thread may read this."""
        return TierStats()

    @property
    def busy(self) -> bool:
        """Whether the tier must be polled again even if the engine has no request."""
        return False

    @property
    def unwritten(self) -> int:
        """How many pages the tier has yet to write. An orderly shutdown waits for them."""
        return 0

    @abstractmethod
    def source(self, fetch: Fetch | None) -> Source | None:
        """Return where a request with this hint from the router can read, or None for nowhere."""

    @abstractmethod
    def clear(self, tenant: str | None) -> Future[None] | None:
        """Remove one tenant's pages, or all pages. Return a future if that ends later."""

    def export(self, pages: Sequence[Page]) -> Read | None:
        """Read listed pages for another tier. The read may be used on any thread."""
        source = self.source(None)
        return source.read(pages) if source else None

    def poll(self) -> None:
        """Make progress on background work. This runs before each step is scheduled."""

    def update_block_map(self) -> None:
        """Apply changes that were made on other threads. This runs before routers are told."""

    def on_evicted(self, kind: int, evicted: Sequence[EvictedPage], held: bool) -> None:
        """Copy evicted pages now, or lose them. Pass `held` on to `Copier.save`."""

    def on_loaded(self, pages: Sequence[Page]) -> None:
        """Note that these pages have reached the device, from this tier or another."""

    def on_missing(self, page: Page) -> None:
        """Note that a read from this tier failed at this page."""

    def on_request_end(self, ended: EndedRequest) -> None:
        """Note which pages a request has used."""

    def release_blocks(self) -> bool:
        """Unpin some device blocks for a running request. Return whether there were any."""
        return False

    def close(self) -> None:
        """Stop the tier's threads and close its files."""
