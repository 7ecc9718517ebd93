"""Places each request of one model on a worker, and on another if that one is lost."""

import asyncio
from dataclasses import replace

from ...configs.settings import FailoverSettings, ModelSettings
from ...workers.protocol.card import WorkerCard
from ...workers.protocol.errors import Overloaded, RequestError, TimedOut, Unavailable
from ...workers.protocol.outputs import Output
from ...workers.protocol.requests import Request
from ...workers.transport import link
from ..routing.balancer import Balancer
from ..routing.ledger import Demand
from .connection import Connection
from .fleet import Discover, Fleet
from .meter import Meter
from .request_state import Attempt, RequestState

# Workers serve in order, so of the requests that a lost one never answered, only the oldest few
# can have killed it. One that is among them three times in a row goes no further.
SUSPECTS = 8
MAX_SUSPICION = 3


class Dispatcher:
    """A `service.Generator`. Only `generate` waits, so choosing and booking are one act."""

    def __init__(
        self,
        model: ModelSettings,
        failover: FailoverSettings,
        balancer: Balancer,
        discover: Discover,
        meter: Meter,
    ) -> None:
        self.name = model.name
        self.balancer = balancer
        self.fleet = Fleet(balancer, discover, model.workers, self)
        self._max_requests = model.max_requests
        self._failover = failover
        self._meter = meter
        self._parked: dict[RequestState, asyncio.TimerHandle] = {}  # until a worker is ready

    async def card(self) -> WorkerCard:
        return self._card

    async def generate(self, request: Request, timeout_s: float | None) -> RequestState:
        state = RequestState(request, Demand.of(request, self._card.identity), self._end)
        if timeout_s is not None:
            error = TimedOut("The request did not finish within its timeout.", "timeout")
            state.timeout = asyncio.get_running_loop().call_later(
                timeout_s, self._end, state, error
            )
        self._place(state)
        try:
            await state.accepted()
        except BaseException:
            state.close()
            raise
        return state

    def joined(self) -> None:
        cards = [worker.address.card for worker in self.fleet.workers.values()]
        self._card = min(cards, key=lambda card: card.capacity.blocks)  # so any can take over
        parked, self._parked = self._parked, {}
        for state, deadline in parked.items():
            deadline.cancel()
            self._place(state)

    def heard(self, worker: Connection, update: link.Update) -> None:
        if update.accepted and (state := worker.requests.get(update.accepted)):
            state.accept(worker.id)
        for output in update.outputs:
            if state := worker.requests.get(output.request_id):
                if output.error:
                    self._fail(state, worker, output.error)
                else:
                    self._advance(state, output)

    def lost(self, worker: Connection) -> None:
        requests = list(worker.requests.values())
        for state in [f for f in requests if f.attempt and not f.attempt.answered][:SUSPECTS]:
            state.suspicion += 1
        for state in requests:
            self._move(state)

    def _place(self, state: RequestState) -> None:
        ready = self.fleet.ready
        moved = state.moves > 0
        allowed = [
            worker.id
            for worker in ready
            if worker.id not in state.refused_by
            and (moved or len(worker.requests) < self._max_requests)
        ]
        state.attempts += 1
        attempt_id = f"{state.transcript.request.id}/{state.attempts}"
        if booking := self.balancer.book(replace(state.demand, id=attempt_id), allowed):
            state.attempt = Attempt(attempt_id, booking)
            worker = self.fleet.workers[booking.worker_id]
            worker.requests[attempt_id] = state
            worker.send(link.Submit(state.transcript.remainder(attempt_id), moved))
        elif not ready and (moved or len(self._parked) < self._max_requests):
            wait_s = self._failover.worker_wait_s
            error = Unavailable(f"No worker for {self.name!r} was ready within {wait_s:g} seconds.")
            self._parked[state] = asyncio.get_running_loop().call_later(
                wait_s, self._end, state, error
            )
        else:
            self._end(state, Overloaded(f"The queue for {self.name!r} is full; try again soon."))

    def _advance(self, state: RequestState, output: Output) -> None:
        attempt, transcript = state.attempt, state.transcript
        assert attempt
        if not attempt.answered:
            attempt.answered, state.suspicion = True, 0
            self.balancer.first_token(attempt.booking)
        try:
            transcript.record(output)
        except RequestError as error:
            self._end(state, error)
            return
        self._meter.output(state, output, attempt.booking.cached_tokens)
        state.put(output)
        if output.finished:
            self._withdraw(state, transcript.tokens)
            self._end(state, finished=True)

    def _fail(self, state: RequestState, worker: Connection, error: RequestError) -> None:
        if isinstance(error, Overloaded):  # other routers have filled it
            state.refused_by.add(worker.id)
            self._withdraw(state)
            self._place(state)
        elif isinstance(error, Unavailable):
            self._move(state)
        else:
            self._end(state, error)

    def _move(self, state: RequestState) -> None:
        self._withdraw(state)
        if state.moves >= self._failover.max_moves or state.suspicion >= MAX_SUSPICION:
            message = f"The request was given up after the loss of {state.moves + 1} workers."
            self._end(state, Unavailable(message))
        else:
            state.moves += 1
            state.refused_by.clear()
            self._meter.failover()
            self._place(state)

    def _withdraw(self, state: RequestState, output_tokens: int | None = None) -> None:
        """Take the request off its worker. `output_tokens` says that it ran to its end there."""
        if attempt := state.attempt:
            state.attempt = None
            self.balancer.release(attempt.booking, output_tokens)
            if worker := self.fleet.workers.get(attempt.booking.worker_id):
                del worker.requests[attempt.id]
                if output_tokens is None:
                    worker.send(link.Cancel(attempt.id))

    def _end(
        self, state: RequestState, error: RequestError | None = None, *, finished: bool = False
    ) -> None:
        """With neither an error nor `finished`, the reader has gone."""
        if state.ended:
            return
        self._withdraw(state)
        if deadline := self._parked.pop(state, None):
            deadline.cancel()
        state.end(error)
        self._meter.ended(state, error, finished)
