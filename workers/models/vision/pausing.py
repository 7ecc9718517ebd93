"""Runs a tower's forward pass a piece at a time, so that the engine can run steps in between.

The pass is transformers' code and cannot yield, so it gets a thread of its own. That thread and its
caller take turns and never run together, which the kernels' thread pool requires.
"""

import threading
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

Result = TypeVar("Result")


class _Abandoned(BaseException):
    """Unwinds a pass whose caller has stopped waiting for it."""


class _Pass(threading.Thread, Generic[Result]):
    result: Result

    def __init__(self, work: Callable[[], Result]) -> None:
        super().__init__(name="vision tower", daemon=True)
        self.may_run = threading.Semaphore(0)
        self.has_paused = threading.Semaphore(0)
        self.done = False
        self.abandoned = False
        self.error: BaseException | None = None
        self._work = work

    def run(self) -> None:
        try:
            self.result = self._work()
        except BaseException as error:
            self.error = None if self.abandoned else error
        self.done = True
        self.has_paused.release()


def pause() -> None:
    """Let the caller of `in_pieces` run. On any other thread this does nothing."""
    thread = threading.current_thread()
    if isinstance(thread, _Pass):
        thread.has_paused.release()
        thread.may_run.acquire()
        if thread.abandoned:
            raise _Abandoned


def in_pieces(work: Callable[[], Result]) -> Generator[None, None, Result]:
    """Return the result of `work`, yielding wherever it calls `pause`. Closing this stops it."""
    thread = _Pass(work)
    thread.start()
    try:
        thread.has_paused.acquire()
        while not thread.done:
            yield
            thread.may_run.release()
            thread.has_paused.acquire()
    finally:
        thread.abandoned = True
        thread.may_run.release()
    if thread.error:
        raise thread.error
    return thread.result
