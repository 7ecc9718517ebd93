"""The workers of one model that this router is connected to."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

from ...workers.common.protocol.messages import Handshake
from ...workers.common.transport import link
from .connection import Connection

logger = logging.getLogger(__name__)

Discover = Callable[[], Awaitable[Sequence[Handshake]]]
Worker = TypeVar("Worker", bound=Connection)

SEARCH_S = 0.25  # between looks for new workers, while some are missing
RECHECK_S = 2.0  # and while none is
STRAGGLER_S = 10.0


class Observer(Protocol):
    def joined(self, worker: Any, snapshot: Any) -> None:
        """A link's first update comes here, and the later ones to `heard`."""

    def heard(self, worker: Any, update: Any) -> None: ...

    def lost(self, worker: Any) -> None: ...


class Fleet(Generic[Worker]):
    """Keeps a link open to every worker that `discover` finds."""

    def __init__(self, kind: type[Worker], discover: Discover, size: int, observer: Observer):
        self.workers: dict[str, Worker] = {}
        self._kind = kind
        self._discover = discover
        self._size = size
        self._observer = observer
        self._links: dict[str, asyncio.Task] = {}
        self._search: asyncio.Task | None = None
        self._grown = asyncio.Event()
        self._mismatch: link.Incompatible | None = None

    @property
    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if not worker.draining]

    @property
    def is_full(self) -> bool:
        return len(self.ready) >= self._size

    async def start(self, least: int = 1, patience_s: float = STRAGGLER_S) -> None:
        """Return once `least` workers are ready, and the rest are or have had time to follow."""
        self._search = asyncio.create_task(self._keep_searching())
        try:
            await self._reach(least)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._reach(self._size), patience_s)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        search, self._search = self._search, None
        for task in filter(None, (search, *self._links.values())):
            task.cancel()

    async def _reach(self, size: int) -> None:
        while len(self.ready) < size:
            if self._mismatch:
                raise self._mismatch
            self._grown.clear()
            await self._grown.wait()

    async def _keep_searching(self) -> None:
        while True:
            try:
                for handshake in await self._discover():
                    if (worker_id := handshake[1]) not in self._links:
                        self._links[worker_id] = asyncio.create_task(self._keep(handshake))
            except Exception:
                logger.exception("The search for workers failed; it goes on.")
            await asyncio.sleep(RECHECK_S if self.is_full else SEARCH_S)

    async def _keep(self, handshake: Handshake) -> None:
        try:
            address = link.read_address(handshake, self._kind.address_type)
        except link.Incompatible as mismatch:
            logger.error("%s", mismatch)
            self._mismatch = mismatch
            self._grown.set()
            return  # its entry stays in `_links`, so it is not tried again
        try:
            with suppress(EOFError, OSError):
                await (await self._kind.open(address)).follow(self._take)
        finally:
            del self._links[address.worker_id]
            if worker := self.workers.pop(address.worker_id, None):
                if not worker.draining and self._search:
                    logger.warning(
                        "Lost worker %s with %d requests.", worker.id, len(worker.requests)
                    )
                self._observer.lost(worker)

    def _take(self, worker: Worker, update: Any) -> None:
        if worker.id in self.workers:
            self._observer.heard(worker, update)
        else:
            self.workers[worker.id] = worker
            self._grown.set()
            self._observer.joined(worker, update)
