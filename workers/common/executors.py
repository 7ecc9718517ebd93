"""A request's slow work, on threads: a few for each tenant, and none once its caller has left."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakValueDictionary

Result = TypeVar("Result")

_CORES = os.cpu_count() or 1
_BUSY_TENANTS = 8  # that can have all their threads at once

_left: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("left", default=None)


class Abandoned(BaseException):
    """Nobody waits for this work. As with a task's cancellation, no handler should stop it."""


def raise_if_cancelled() -> None:
    """Call it between the parts of a long job. Outside a lane it does nothing."""
    if (left := _left.get()) and left.is_set():
        raise Abandoned


class TenantExecutor:
    """A tenant's jobs start in order. One keeps its place until its thread is really free."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._threads = ThreadPoolExecutor(_BUSY_TENANTS * width, "lane")
        self._lanes: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, tenant: str, work: Callable[..., Result], *arguments: Any) -> Result:
        """Cancelling this drops the work, or stops it at its next `raise_if_cancelled`."""
        loop, left = asyncio.get_running_loop(), threading.Event()
        lane = self._lanes.setdefault((loop, tenant), asyncio.Semaphore(self.width))
        await lane.acquire()

        def begin() -> Result:
            _left.set(left)
            raise_if_cancelled()
            return work(*arguments)

        def release(job: asyncio.Future[Result]) -> None:
            lane.release()
            job.exception()  # or one that nobody awaits would be logged

        job = loop.run_in_executor(self._threads, contextvars.copy_context().run, begin)
        job.add_done_callback(release)
        try:
            return await asyncio.shield(job)
        finally:
            left.set()
            del job  # its exception's traceback holds this frame


TEXT_EXECUTOR = TenantExecutor(min(32, _CORES + 4))
GRAMMAR_EXECUTOR = TenantExecutor(
    min(16, max(2, _CORES // 2))
)  # one call of llguidance can take seconds
IMAGES = TenantExecutor(2)  # for headers, whose compressed metadata can take tens of MiB
