"""The disk tier, as the engine's thread sees it: what is there, and what is still to be written."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol

from ....common.protocol.events import TierStats
from ...cache import Cache, kind_of
from ...changes import ChangeLog
from ...pool import Page
from ..copying import Read
from ..host import HostTier
from ..meter import Speed

Gather = Callable[[Sequence[Page]], Iterator[tuple[list[Page], Read]]]


class Write(Protocol):
    def done(self) -> bool: ...


class DiskStore(Protocol):
    """No call waits for the disk. Changes take effect in the order of their calls."""

    speed: Speed  # until it is measured
    chunk_bytes: int
    wake: Callable[[], None]  # it calls this, on any thread, when there is something to poll for

    @property
    def stats(self) -> TierStats: ...

    def news(self) -> list[tuple[Page, bool]]:
        """The pages that anybody has stored or removed since the last call, in order."""

    def read(self, pages: Sequence[Page]) -> Read:
        """A page that fails is removed."""

    def write(self, pages: Sequence[Page], tenants: Sequence[str], read: Read) -> Write: ...

    def touch(self, pages: Sequence[Page]) -> None:
        """These were just used. Of them, the last is evicted first."""

    def clear(self, tenant: str | None) -> Future[None]: ...

    def close(self) -> None: ...


class DiskTier:
    """Every page is written soon after it is computed, so that a killed worker loses little."""

    def __init__(
        self, store: DiskStore, cache: Cache, host: HostTier, page_bytes: Sequence[int], window: int
    ) -> None:
        self.store, self.changes = store, ChangeLog()
        self.block_map: list[set[bytes]] = [set() for _ in cache.block_map]
        self._cache, self._host, self._page_bytes, self._window = cache, host, page_bytes, window
        self._backlog: deque[Page] = deque(maxlen=sum(p.size for p in cache.pools + host.pools))
        self._writes: deque[tuple[Write, list[Page]]] = deque()
        self._writing: set[Page] = set()
        self._writing_bytes = 0
        for pool in cache.pools:
            pool.fresh = self._backlog

    @property
    def unwritten(self) -> int:
        return len(self._backlog) + len(self._writing)

    def has(self, page: Page) -> bool:
        return page[0] in self.block_map[page[1]]

    def poll(self, gather: Gather) -> None:
        while self._writes and self._writes[0][0].done():
            self._stop_writing(self._writes.popleft()[1])
        self.hear()
        if self._backlog:
            tenants = self._take_backlog()
            for pages, read in gather(list(tenants)):
                write = self.store.write(pages, [tenants.pop(page) for page in pages], read)
                self._writes.append((write, pages))
            self._stop_writing(tenants)  # those that could not be copied

    def hear(self) -> None:
        for page, stored in self.store.news():
            if -len(self.block_map) <= page[1] < len(self.block_map):  # or the index is damaged
                self.note(page, stored)

    def note(self, page: Page, stored: bool) -> None:
        key, group = page
        if self.has(page) != stored:
            (self.block_map[group].add if stored else self.block_map[group].remove)(key)
            if group <= 0:
                self.changes.note(key, stored)

    def refresh(self, pages: Iterable[Page]) -> None:
        """A request has used these. Any that the disk has dropped are written again."""
        pages = list(pages)
        self._backlog += [page for page in pages if not self.has(page)]
        self.store.touch(pages)

    def _stop_writing(self, pages: Iterable[Page]) -> None:
        for page in pages:
            self._writing.remove(page)
            self._writing_bytes -= self._page_bytes[kind_of(page)]

    def _take_backlog(self) -> dict[Page, str]:
        tenants = {}
        while self._backlog and self._writing_bytes < self._window:
            page = self._backlog.popleft()
            if self.has(page) or page in self._writing:
                continue
            for tier in (self._cache, self._host):
                if (at := tier.find(page)) is not None:
                    tenants[page] = tier.pools[kind_of(page)].owners[at].tenant
                    self._writing.add(page)
                    self._writing_bytes += self._page_bytes[kind_of(page)]
                    break
        return tenants
