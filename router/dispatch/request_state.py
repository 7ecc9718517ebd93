"""One request, from its arrival until its last output has been read."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from ...workers.protocol.errors import RequestError
from ...workers.protocol.outputs import Output
from ...workers.protocol.requests import Request
from ..routing.ledger import Booking, Demand
from .transcript import Transcript


@dataclass(slots=True)
class Attempt:
    """A request's stay at one worker. Its id is its own, so no output of an earlier one gets in."""

    id: str
    booking: Booking
    answered: bool = False


class RequestState:
    """Outputs that the reader has not taken merge into one, so it holds at most the answer."""

    def __init__(self, request: Request, demand: Demand, abandon: Callable[["RequestState"], None]):
        self.transcript = Transcript(request)
        self.demand = demand
        self.worker_id = ""  # the last to accept it
        self.attempt: Attempt | None = None
        self.attempts = 0
        self.moves = 0
        self.suspicion = 0  # workers in a row that were lost as it came to be served
        self.refused_by: set[str] = set()
        self.arrived_at = time.monotonic()
        self.first_output_at: float | None = None
        self.timeout: asyncio.TimerHandle | None = None
        self.ended = False
        self._abandon = abandon
        self._unread: Output | None = None
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    def accept(self, worker_id: str) -> None:
        self.worker_id = worker_id
        self._changed.set()

    def put(self, output: Output) -> None:
        output.request_id = self.transcript.request.id
        if self._unread:
            self._unread.extend(output)
        else:
            self._unread = output
        self._changed.set()

    def end(self, error: RequestError | None) -> None:
        self.ended, self._error = True, error
        if self.timeout:
            self.timeout.cancel()
        self._changed.set()

    async def accepted(self) -> None:
        while not (self.worker_id or self.ended):
            await self._change()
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
        self._abandon(self)

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
