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

SEARCH_S = 0.25  # the time between two searches for new workers, while some are missing
RECHECK_S = 2.0  # the same, while the fleet is complete
STRAGGLER_S = 10.0  # at start-up, how long to wait for the other workers once one is ready


class Observer(Protocol):
    """What a fleet tells its dispatcher about the workers."""

    def on_joined(self, worker: Any, snapshot: Any) -> None:
        """Take a new worker and the first update of its link."""

    def on_update(self, worker: Any, update: Any) -> None:
        """Take each later update of a worker."""

    def on_lost(self, worker: Any) -> None:
        """Take note that a worker's link has ended."""


class Fleet(Generic[Worker]):
    """Keeps a link open to every worker that `discover` finds."""

    def __init__(
        self, connection_type: type[Worker], discover: Discover, size: int, observer: Observer
    ) -> None:
        self.workers: dict[str, Worker] = {}
        self._connection_type = connection_type
        self._discover = discover
        self._size = size
        self._observer = observer
        self._links: dict[str, asyncio.Task] = {}  # the task that reads each worker's link
        self._search: asyncio.Task | None = None
        self._changed = asyncio.Event()  # set when a worker joins or proves incompatible
        self._mismatch: link.Incompatible | None = None

    @property
    def ready(self) -> list[Worker]:
        """The connected workers that take new requests."""
        return [worker for worker in self.workers.values() if not worker.draining]

    @property
    def is_full(self) -> bool:
        """Whether as many workers are ready as the config asks for."""
        return len(self.ready) >= self._size

    async def start(self, least: int = 1, patience_s: float = STRAGGLER_S) -> None:
        """Start to search for workers.

        This returns once `least` workers are ready, and the others are ready too or have had
        `patience_s` more to follow.
        """
        self._search = asyncio.create_task(self._keep_searching())
        try:
            await self._wait_for_ready(least)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wait_for_ready(self._size), patience_s)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End the search and close every link."""
        if self._search:
            self._search.cancel()
            self._search = None
        for task in self._links.values():
            task.cancel()

    async def _wait_for_ready(self, size: int) -> None:
        while len(self.ready) < size:
            if self._mismatch:
                raise self._mismatch
            self._changed.clear()
            await self._changed.wait()

    async def _keep_searching(self) -> None:
        while True:
            try:
                for handshake in await self._discover():
                    _, worker_id, _ = handshake
                    if worker_id not in self._links:
                        self._links[worker_id] = asyncio.create_task(self._run_link(handshake))
            except Exception:
                logger.exception("The search for workers failed; it goes on.")
            await asyncio.sleep(RECHECK_S if self.is_full else SEARCH_S)

    async def _run_link(self, handshake: Handshake) -> None:
        """Connect to one worker, and pass on its updates until the link ends."""
        try:
            address = link.read_address(handshake, self._connection_type.address_type)
        except link.Incompatible as mismatch:
            logger.error("%s", mismatch)
            self._mismatch = mismatch
            self._changed.set()
            return  # its entry stays in `_links`, so it is not tried again
        try:
            with suppress(EOFError, OSError):
                connection = await self._connection_type.open(address)
                await connection.read_updates(self._on_update)
        finally:
            del self._links[address.worker_id]
            if worker := self.workers.pop(address.worker_id, None):
                if not worker.draining and self._search:
                    logger.warning(
                        "Lost worker %s with %d requests.", worker.id, len(worker.requests)
                    )
                self._observer.on_lost(worker)

    def _on_update(self, worker: Worker, update: Any) -> None:
        if worker.id in self.workers:
            self._observer.on_update(worker, update)
        else:
            self.workers[worker.id] = worker
            self._changed.set()
            self._observer.on_joined(worker, update)
