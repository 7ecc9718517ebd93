"""Buffers one request's outputs until its reader takes them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from ..protocol.errors import RequestError, TimedOut
from ..protocol.outputs import Output


def timed_out() -> TimedOut:
    return TimedOut("The request did not finish within its timeout.", "timeout")


class OutputStream:
    """One request's outputs. Unread ones are merged, so it never holds more than the answer.

    A stream belongs to the event loop that made it. `abort` is called with the stream and an error
    at the timeout, or with the stream and None when the reader leaves. It must stop the work and
    call `end`.
    """

    def __init__(
        self,
        request_id: str,
        timeout_s: float | None,
        abort: Callable[[Any, RequestError | None], None],
    ) -> None:
        self.request_id = request_id
        self.worker_id = ""  # of the last worker that accepted the request
        self.ended = False
        self.event_loop = asyncio.get_running_loop()
        self._abort = abort
        self._unread: Output | None = None
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        if timeout_s is not None:
            self._timer = self.event_loop.call_later(timeout_s, abort, self, timed_out())

    def accept(self, worker_id: str) -> None:
        self.worker_id = worker_id
        self._changed.set()

    def put(self, output: Output) -> None:
        output.request_id = self.request_id
        if self._unread:
            self._unread.extend(output)
        else:
            self._unread = output
        self._changed.set()

    def end(self, error: RequestError | None) -> None:
        """End the stream. The reader gets any unread output, and then the error if there is one."""
        self.ended = True
        self._error = error
        if self._timer:
            self._timer.cancel()
        self._changed.set()

    async def accepted(self) -> None:
        """Wait until a worker accepts the request, or raise its refusal.

        Cancelling the call closes the stream.
        """
        try:
            while not (self.worker_id or self.ended):
                await self._wait_for_change()
        except BaseException:
            self.close()
            raise
        if self._error and not self._unread:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[Output]:
        while self._unread or not self.ended:
            if self._unread:
                output, self._unread = self._unread, None
                yield output
            else:
                await self._wait_for_change()
        if self._error:
            raise self._error

    def close(self) -> None:
        """Stop the request, because its reader has left."""
        self._abort(self, None)

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
