"""Runs each request that is suspected of crashing workers with no other request beside it.

If the worker then crashes, the router knows which request caused it. Quarantined requests run one
at a time, whichever routers they come from.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

POLL_S = 0.01


class QuarantineWorker(Protocol):
    """What the queue needs of the worker's link server."""

    @property
    def healthy(self) -> bool: ...

    def report(self) -> None:
        """Send every router the worker's state, which includes `QuarantineQueue.current`."""

    def return_requests(self) -> None:
        """Give every request that has started back to its router, to be moved elsewhere."""

    def is_empty(self) -> bool:
        """Whether the work of the returned requests has really ended."""

    def has(self, request_id: str) -> bool:
        """Whether the request is still unfinished at this worker."""


class QuarantineQueue:
    """A worker's quarantined requests. While it has any, other requests wait for admission."""

    def __init__(self, worker: QuarantineWorker) -> None:
        # The id of the quarantined request that is running. It is "" while the worker is being
        # emptied for the next one, and None when no request is quarantined.
        self.current: str | None = None
        # For each request that is held back, quarantined or not, the function that starts it.
        self.waiting: dict[str, Callable[[], None]] = {}
        self._queue: list[str] = []
        self._worker = worker

    def add(self, request_id: str, start: Callable[[], None]) -> None:
        """Queue a request, and call `start` when it can have the worker to itself."""
        self.waiting[request_id] = start
        self._queue.append(request_id)
        if self.current is None:
            self.current = ""
            self._task = asyncio.create_task(self._run())

    def release(self, request_id: str) -> None:
        """End the quarantine of a running request that has proved harmless."""
        if self.current == request_id:
            self.current = ""

    async def _run(self) -> None:
        while self._queue:
            request_id = self._queue.pop(0)
            if request_id in self.waiting:  # Otherwise it has been cancelled.
                await self._empty_worker()
                await self._run_isolated(request_id)
        self.current = None
        held_back, self.waiting = self.waiting, {}
        self._worker.report()
        for start in held_back.values():
            start()

    async def _run_isolated(self, request_id: str) -> None:
        self.current = request_id
        self._worker.report()
        await asyncio.sleep(POLL_S)  # The router must hear first, in case the crash is immediate.
        if start := self.waiting.pop(request_id, None):  # It may have been cancelled meanwhile.
            start()
        while self.current and self._worker.has(request_id):
            await asyncio.sleep(POLL_S)

    async def _empty_worker(self) -> None:
        """Wait for the other requests to leave, so that none of them can cause the next crash."""
        self.current = ""
        self._worker.report()
        self._worker.return_requests()
        await asyncio.sleep(POLL_S)
        while not (self._worker.is_empty() and self._worker.healthy):
            await asyncio.sleep(POLL_S)
