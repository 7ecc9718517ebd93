"""One request's outputs, held for their reader."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from ..protocol.errors import RequestError, TimedOut
from ..protocol.outputs import Output


def timed_out() -> TimedOut:
    return TimedOut("The request did not finish within its timeout.", "timeout")


class OutputStream:
    """Outputs that the reader has not taken merge into one, so it holds at most the answer.

    It belongs to the event loop that made it. `abort` is called with the stream and an error at
    the timeout, or with None when the reader leaves, and must stop the work and call `end`.
    """

    def __init__(
        self,
        request_id: str,
        timeout_s: float | None,
        abort: Callable[[Any, RequestError | None], None],
    ) -> None:
        self.request_id = request_id
        self.worker_id = ""  # the last to accept it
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
        self.ended, self._error = True, error
        if self._timer:
            self._timer.cancel()
        self._changed.set()

    async def accepted(self) -> None:
        """Raises a refusal. Cancelling it closes the stream."""
        try:
            while not (self.worker_id or self.ended):
                await self._change()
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
                await self._change()
        if self._error:
            raise self._error

    def close(self) -> None:
        self._abort(self, None)

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
