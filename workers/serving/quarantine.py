"""Runs the suspects of crashes alone, one at a time, whichever routers they come from."""

import asyncio
from collections.abc import Callable
from typing import Protocol

POLL_S = 0.01


class Worker(Protocol):
    @property
    def healthy(self) -> bool: ...

    def announce(self) -> None:
        """Tell the routers of `QuarantineQueue.current`."""

    def send_away(self) -> None:
        """Give every request that has started back to its router."""

    def is_empty(self) -> bool:
        """Whether the work of those requests has really ended."""

    def has(self, request_id: str) -> bool: ...


class QuarantineQueue:
    """While any suspect is here, every other request waits at the door."""

    def __init__(self, worker: Worker) -> None:
        self.current: str | None = None  # who runs alone; empty while the others leave
        self.waiting: dict[str, Callable[[], None]] = {}  # how to start each request
        self._suspects: list[str] = []
        self._worker = worker

    def add_suspect(self, request_id: str, start: Callable[[], None]) -> None:
        self.waiting[request_id] = start
        self._suspects.append(request_id)
        if self.current is None:
            self.current = ""
            self._task = asyncio.create_task(self._run())

    def clear(self, request_id: str) -> None:
        if self.current == request_id:
            self.current = ""

    async def _run(self) -> None:
        worker = self._worker
        while self._suspects:
            if (request_id := self._suspects.pop(0)) in self.waiting:
                await self._empty()
                await self._try(request_id)
        self.current, waiting, self.waiting = None, self.waiting, {}
        worker.announce()
        for start in waiting.values():
            start()

    async def _try(self, request_id: str) -> None:
        self.current = request_id
        self._worker.announce()
        await asyncio.sleep(POLL_S)  # so that its router knows, even if it crashes at once
        if start := self.waiting.pop(request_id, None):  # unless it has been cancelled
            start()
        while self.current and self._worker.has(request_id):
            await asyncio.sleep(POLL_S)

    async def _empty(self) -> None:
        """Or a step of theirs could crash, and the suspect would be blamed."""
        self.current = ""
        self._worker.announce()
        self._worker.send_away()
        await asyncio.sleep(POLL_S)
        while not (self._worker.is_empty() and self._worker.healthy):
            await asyncio.sleep(POLL_S)
