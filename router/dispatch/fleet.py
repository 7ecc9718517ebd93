"""The workers of one model that this router is connected to."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Protocol

from ...workers.transport import link
from ..routing.balancer import Balancer
from .connection import Connection

logger = logging.getLogger(__name__)

Discover = Callable[[], Awaitable[Sequence[link.Address]]]

SEARCH_S = 0.25  # between looks for new workers, while some are missing
RECHECK_S = 2.0  # and while none is
STRAGGLER_S = 10.0


class Observer(Protocol):
    def joined(self) -> None: ...

    def heard(self, worker: Connection, update: link.Update) -> None: ...

    def lost(self, worker: Connection) -> None: ...


class Fleet:
    """Keeps a link open to every worker that `discover` finds, and the balancer in step."""

    def __init__(self, balancer: Balancer, discover: Discover, size: int, observer: Observer):
        self.workers: dict[str, Connection] = {}
        self._balancer = balancer
        self._discover = discover
        self._size = size
        self._observer = observer
        self._links: dict[str, asyncio.Task] = {}
        self._search: asyncio.Task | None = None
        self._grown = asyncio.Event()
        self._mismatch: str | None = None

    @property
    def ready(self) -> list[Connection]:
        return [worker for worker in self.workers.values() if worker.state == "ready"]

    async def start(self) -> None:
        """Return once a worker is ready, and the rest are or have had some time to follow."""
        self._search = asyncio.create_task(self._keep_searching())
        try:
            await self._reach(1)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._reach(self._size), STRAGGLER_S)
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
                raise RuntimeError(self._mismatch)
            self._grown.clear()
            await self._grown.wait()

    async def _keep_searching(self) -> None:
        while True:
            try:
                for address in await self._discover():
                    if address.worker_id not in self._links:
                        self._links[address.worker_id] = asyncio.create_task(self._keep(address))
            except Exception:
                logger.exception("The search for workers failed; it goes on.")
            await asyncio.sleep(SEARCH_S if len(self.ready) < self._size else RECHECK_S)

    async def _keep(self, address: link.Address) -> None:
        worker_id = address.worker_id
        if address.fingerprint != link.fingerprint(address.card.identity):
            self._mismatch = (
                f"worker {worker_id} hashes blocks differently from the router; "
                "install the same version of prefixserve on every node"
            )
            logger.error(self._mismatch)
            self._grown.set()
            return  # its entry stays in `_links`, so it is not tried again
        self._balancer.add_worker(worker_id)
        try:
            with suppress(EOFError, OSError):
                await (await Connection.open(address)).follow(self._take)
        finally:
            del self._links[worker_id]
            self._balancer.remove_worker(worker_id)
            if worker := self.workers.pop(worker_id, None):
                if worker.state != "draining" and self._search:
                    logger.warning(
                        "Lost worker %s with %d requests.", worker_id, len(worker.requests)
                    )
                self._observer.lost(worker)

    def _take(self, worker: Connection, update: link.Update) -> None:
        if update.report:
            due = self._balancer.apply(update.report)
            if due and (update.report.snapshot or not worker.snapshot_due):
                worker.send(link.AskSnapshot())
            worker.snapshot_due = due
            if worker.id not in self.workers:
                self._warn_if_unlike(worker)
                self.workers[worker.id] = worker
                self._grown.set()
                self._observer.joined()
        self._observer.heard(worker, update)

    def _warn_if_unlike(self, new: Connection) -> None:
        ours = new.address.card.worker_identity
        for worker in self.workers.values():
            theirs = worker.address.card.worker_identity
            if ours and theirs and ours != theirs:
                logger.warning(
                    "Worker %s differs from worker %s: %s. An answer may depend on which one "
                    "gives it, and may change course in a failover.",
                    new.id,
                    worker.id,
                    "; ".join(ours.differences(theirs)),
                )
                return
