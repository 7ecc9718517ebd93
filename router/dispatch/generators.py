"""A router's way to the workers of one generating model."""

import logging
from dataclasses import replace

from ...configs.settings import FailoverSettings, ModelSettings
from ...workers.protocol.card import WorkerCard
from ...workers.protocol.errors import Overloaded, RequestError, Unavailable
from ...workers.protocol.messages import Cancel, Generate, GeneratorUpdate
from ...workers.protocol.outputs import Output
from ...workers.protocol.requests import Request
from ..routing.balancer import Balancer
from ..routing.ledger import Demand
from .connection import GeneratorConnection
from .dispatcher import Dispatcher
from .fleet import Discover
from .meter import Meter
from .request_state import Attempt, RequestState

logger = logging.getLogger(__name__)

# Workers serve in order, so of the requests that a lost one never answered, only the oldest few
# can have killed it.
SUSPECTS = 8


class GeneratorDispatcher(Dispatcher[GeneratorConnection, RequestState]):
    """A `service.Generator`. Only `generate` waits, so choosing and booking are one act."""

    def __init__(
        self,
        model: ModelSettings,
        failover: FailoverSettings,
        balancer: Balancer,
        discover: Discover,
        meter: Meter,
    ) -> None:
        super().__init__(model.name, failover, GeneratorConnection, discover, model.workers)
        self.balancer = balancer
        self._max_requests = model.max_requests
        self._meter = meter

    async def card(self) -> WorkerCard:
        return self._card

    async def generate(self, request: Request, timeout_s: float | None) -> RequestState:
        demand = Demand.of(request, self._card.identity, recurrent=self._card.capacity.states > 0)
        state = RequestState(request, demand, timeout_s, self._end)
        self._place(state)
        await state.accepted()
        return state

    def joined(self, worker: GeneratorConnection, snapshot: GeneratorUpdate) -> None:
        self._warn_if_unlike(worker)
        self.balancer.add_worker(worker.id)
        self.heard(worker, snapshot)
        cards = [each.address.card for each in self.fleet.workers.values()]
        # The smallest, so that any can take over.
        self._card = min(cards, key=lambda card: (card.capacity.blocks, card.capacity.states))
        super().joined(worker, snapshot)

    def heard(self, worker: GeneratorConnection, update: GeneratorUpdate) -> None:
        if update.report:
            self.balancer.apply(update.report)
        if update.accepted and (state := worker.requests.get(update.accepted)):
            state.accept(worker.id)
        for output in update.outputs:
            if state := worker.requests.get(output.request_id):
                if output.error:
                    self._fail(state, worker, output.error)
                else:
                    self._advance(state, output)

    def lost(self, worker: GeneratorConnection) -> None:
        self.balancer.remove_worker(worker.id)
        super().lost(worker)

    def _warn_if_unlike(self, new: GeneratorConnection) -> None:
        ours = new.address.card.worker_identity
        for worker in self.fleet.workers.values():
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
        attempt_id = f"{state.request_id}/{state.attempts}"
        if booking := self.balancer.book(replace(state.demand, id=attempt_id), allowed):
            state.attempt = Attempt(attempt_id, booking)
            command = Generate(attempt_id, state.transcript.remainder(attempt_id), moved)
            self._send(self.fleet.workers[booking.worker_id], state, command)
        elif not ready and (moved or len(self._parked) < self._max_requests):
            self._park(state)
        else:
            self._end(state, self._overloaded())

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
            self._end(state, None, finished=True)

    def _fail(self, state: RequestState, worker: GeneratorConnection, error: RequestError) -> None:
        if isinstance(error, Overloaded):  # other routers have filled it
            state.refused_by.add(worker.id)
            self._withdraw(state)
            self._place(state)
        elif isinstance(error, Unavailable):
            self._move(state)
        else:
            self._end(state, error)

    def _suspects(self, states: list[RequestState]) -> list[RequestState]:
        unanswered = [state for state in states if state.attempt and not state.attempt.answered]
        return unanswered[:SUSPECTS]

    def _moving(self, state: RequestState) -> None:
        state.refused_by.clear()
        self._meter.failover()

    def _withdraw(self, state: RequestState, output_tokens: int | None = None) -> None:
        """`output_tokens` says that the request ran to its end there."""
        if attempt := state.attempt:
            state.attempt = None
            self.balancer.release(attempt.booking, output_tokens)
            if worker := self.fleet.workers.get(attempt.booking.worker_id):
                del worker.requests[attempt.id]
                if output_tokens is None:
                    worker.send(Cancel(attempt.id))

    def _end(
        self, state: RequestState, error: RequestError | None, *, finished: bool = False
    ) -> None:
        """With neither an error nor `finished`, the reader has gone."""
        if not state.ended:
            self._withdraw(state)
            self._unpark(state)
            state.end(error)
            self._meter.ended(state, error, finished)
