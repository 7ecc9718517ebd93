"""The disk tier on the engine's thread: which pages are on disk, and which are to be written."""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Protocol

from ....common.protocol.events import DISK, TierStats
from ....common.protocol.peers import Fetch
from ...cache import kind_of
from ...pool import Page
from ..copying import Read
from ..meter import Speed
from ..tier import EndedRequest, Source, Tier
from ..tier_set import TierSet


class Write(Protocol):
    """A write that has been started. It is done when it has succeeded or failed."""

    def done(self) -> bool: ...


class DiskStore(Protocol):
    """A disk, real or simulated. No call waits for it, and changes take effect in call order."""

    speed: Speed  # assumed until loads have been measured
    chunk_bytes: int  # the most that one read should ask for

    @property
    def stats(self) -> TierStats: ...

    def drain_changes(self) -> list[tuple[Page, bool]]:
        """Return the pages that any process has stored (True) or removed since the last call."""

    def read(self, pages: Sequence[Page]) -> Read:
        """Start to read pages. A page that fails its check is removed."""

    def write(self, pages: Sequence[Page], tenants: Sequence[str], read: Read) -> Write:
        """Start to write the pages whose bytes `read` will give."""

    def touch(self, pages: Sequence[Page]) -> None:
        """Mark pages as just used. Among them, the last will be evicted first."""

    def clear(self, tenant: str | None) -> Future[None]:
        """Start to remove one tenant's pages, or all pages."""

    def close(self) -> None: ...


class DiskTier(Tier):
    """Writes every page soon after it is computed, so that a killed worker loses little."""

    name = DISK

    def __init__(self, tier_set: TierSet, store: DiskStore) -> None:
        super().__init__()
        self.store = store
        self.speed = store.speed
        self.chunk_bytes = store.chunk_bytes
        self._tier_set = tier_set
        self._keys: list[set[bytes]] = [set() for _ in tier_set.cache.block_map]
        self.block_map = self._keys
        # A page can be written only while it is in memory, so a longer backlog would be of no use.
        pages_in_memory = sum([pool.size for pools in tier_set.pools_by_tier for pool in pools])
        self._backlog: deque[Page] = deque(maxlen=pages_in_memory)
        self._writes: deque[tuple[Write, list[Page]]] = deque()  # oldest first
        self._writing: set[Page] = set()  # the pages of those writes
        self._writing_bytes = 0
        self._clearings: list[Future[None]] = []
        tier_set.cache.subscribe(self._backlog)

    @property
    def stats(self) -> TierStats:
        return self.store.stats

    @property
    def unwritten(self) -> int:
        return len(self._backlog) + len(self._writing)

    def source(self, fetch: Fetch | None) -> Source | None:
        """Give no source during a reset, when the block map still lists what is being removed."""
        return None if self._clearings else Source(self, self.store.read)

    def poll(self) -> None:
        """Take note of the work that has finished, and start to write more of the backlog."""
        if self._clearings:
            self._clearings = [clearing for clearing in self._clearings if not clearing.done()]
        while self._writes and self._writes[0][0].done():
            _, pages = self._writes.popleft()
            self._stop_writing(pages)
        self.update_block_map()
        if self._backlog:
            tenants = self._take_from_backlog()
            for pages, read in self._tier_set.export(list(tenants)):
                write = self.store.write(pages, [tenants.pop(page) for page in pages], read)
                self._writes.append((write, pages))
            self._stop_writing(tenants)  # the pages that are left could not be copied

    def update_block_map(self) -> None:
        groups = len(self._keys)
        for page, stored in self.store.drain_changes():
            if -groups <= page[1] < groups:  # a damaged index may name any group
                self._set_listed(page, stored)

    def on_missing(self, page: Page) -> None:
        self._set_listed(page, False)

    def on_request_end(self, ended: EndedRequest) -> None:
        """Mark the request's pages as used, and write again any that the disk has dropped."""
        probe = self._tier_set.probe
        # With windows or recurrent state, a hit on the prompt alone needs pages of its own.
        needed = probe.pages(ended.hashes[: ended.prompt_blocks]) + probe.pages(ended.hashes)
        pages = list(dict.fromkeys(needed))
        self._backlog += [page for page in pages if not self._is_listed(page)]
        self.store.touch(pages)

    def clear(self, tenant: str | None) -> Future[None]:
        clearing = self.store.clear(tenant)
        self._clearings.append(clearing)
        return clearing

    def close(self) -> None:
        self.store.close()

    def _is_listed(self, page: Page) -> bool:
        key, group = page
        return key in self._keys[group]

    def _set_listed(self, page: Page, stored: bool) -> None:
        if self._is_listed(page) == stored:
            return
        key, group = page
        if stored:
            self._keys[group].add(key)
        else:
            self._keys[group].remove(key)
        self.changes.note_page(page, stored)

    def _stop_writing(self, pages: Iterable[Page]) -> None:
        page_bytes = self._tier_set.copier.page_bytes
        for page in pages:
            self._writing.remove(page)
            self._writing_bytes -= page_bytes[kind_of(page)]

    def _take_from_backlog(self) -> dict[Page, str]:
        """Mark the next pages as being written, up to the limit, and return their tenants."""
        tenants = {}
        max_bytes = self._tier_set.window_bytes
        page_bytes = self._tier_set.copier.page_bytes
        while self._backlog and self._writing_bytes < max_bytes:
            page = self._backlog.popleft()
            if self._is_listed(page) or page in self._writing:
                continue
            if (tenant := self._tier_set.tenant_of(page)) is not None:
                tenants[page] = tenant
                self._writing.add(page)
                self._writing_bytes += page_bytes[kind_of(page)]
        return tenants
