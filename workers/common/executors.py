"""Runs requests' slow work on threads, with a limit for each tenant and with cancellation."""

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
_BUSY_TENANTS = 8  # how many tenants can have all their threads at once

_cancelled: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "cancelled", default=None
)


class Abandoned(BaseException):
    """Stops a job whose caller has left. Like `CancelledError`, no handler should catch it."""


def raise_if_cancelled() -> None:
    """Raise `Abandoned` if the caller of the running job has left.

    Call this between the parts of a long job. Outside a `TenantExecutor` it does nothing.
    """
    cancelled = _cancelled.get()
    if cancelled and cancelled.is_set():
        raise Abandoned


class TenantExecutor:
    """A thread pool in which each tenant runs at most `width` jobs at once, in order.

    A cancelled job counts against that limit until its thread is really free.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self._threads = ThreadPoolExecutor(_BUSY_TENANTS * width, "tenant")
        self._semaphores: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, tenant: str, work: Callable[..., Result], *arguments: Any) -> Result:
        """Run `work` on a thread, and return its result.

        Cancelling the call drops the work, or stops it at its next `raise_if_cancelled`.
        """
        loop = asyncio.get_running_loop()
        cancelled = threading.Event()
        semaphore = self._semaphores.setdefault((loop, tenant), asyncio.Semaphore(self.width))
        await semaphore.acquire()

        def begin() -> Result:
            _cancelled.set(cancelled)
            raise_if_cancelled()
            return work(*arguments)

        def release(job: asyncio.Future[Result]) -> None:
            semaphore.release()
            job.exception()  # Otherwise asyncio logs an exception that nobody awaits.

        job = loop.run_in_executor(self._threads, contextvars.copy_context().run, begin)
        job.add_done_callback(release)
        try:
            return await asyncio.shield(job)
        finally:
            cancelled.set()
            del job  # Its exception's traceback holds this frame, which would make a cycle.


TEXT_EXECUTOR = TenantExecutor(min(32, _CORES + 4))
# Grammars have threads of their own, because one call of llguidance can take seconds.
GRAMMAR_EXECUTOR = TenantExecutor(min(16, max(2, _CORES // 2)))
# This executor reads images' headers. It has few threads, because one header's compressed metadata
# can expand to tens of MiB.
IMAGE_EXECUTOR = TenantExecutor(2)
