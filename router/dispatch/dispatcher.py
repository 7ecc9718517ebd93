"""Places each request of one model on a worker, and on another if that one is lost."""

import asyncio
from dataclasses import replace

from ...configs.settings import FailoverSettings, ModelSettings
from ...workers.protocol import link
from ...workers.protocol.card import WorkerCard
from ...workers.protocol.errors import Overloaded, RequestError, TimedOut, Unavailable
from ...workers.protocol.outputs import Output
from ...workers.protocol.requests import Request
from ..balancer import Balancer
from ..ledger import Demand
from .connection import Connection
from .fleet import Discover, Fleet
from .flight import Attempt, Flight
from .meter import Meter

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
        self._parked: dict[Flight, asyncio.TimerHandle] = {}  # until a worker is ready

    async def card(self) -> WorkerCard:
        return self._card

    async def generate(self, request: Request, timeout_s: float | None) -> Flight:
        flight = Flight(request, Demand.of(request, self._card.identity), self._end)
        if timeout_s is not None:
            error = TimedOut("The request did not finish within its timeout.", "timeout")
            flight.timeout = asyncio.get_running_loop().call_later(
                timeout_s, self._end, flight, error
            )
        self._place(flight)
        try:
            await flight.accepted()
        except BaseException:
            flight.close()
            raise
        return flight

    def joined(self) -> None:
        cards = [worker.address.card for worker in self.fleet.workers.values()]
        self._card = min(cards, key=lambda card: card.capacity.blocks)  # so any can take over
        parked, self._parked = self._parked, {}
        for flight, deadline in parked.items():
            deadline.cancel()
            self._place(flight)

    def heard(self, worker: Connection, update: link.Update) -> None:
        if update.accepted and (flight := worker.flights.get(update.accepted)):
            flight.accept(worker.id)
        for output in update.outputs:
            if flight := worker.flights.get(output.request_id):
                if output.error:
                    self._fail(flight, worker, output.error)
                else:
                    self._advance(flight, output)

    def lost(self, worker: Connection) -> None:
        flights = list(worker.flights.values())
        for flight in [f for f in flights if f.attempt and not f.attempt.answered][:SUSPECTS]:
            flight.suspicion += 1
        for flight in flights:
            self._move(flight)

    def _place(self, flight: Flight) -> None:
        ready = self.fleet.ready
        moved = flight.moves > 0
        allowed = [
            worker.id
            for worker in ready
            if worker.id not in flight.refused_by
            and (moved or len(worker.flights) < self._max_requests)
        ]
        flight.attempts += 1
        attempt_id = f"{flight.transcript.request.id}/{flight.attempts}"
        if booking := self.balancer.book(replace(flight.demand, id=attempt_id), allowed):
            flight.attempt = Attempt(attempt_id, booking)
            worker = self.fleet.workers[booking.worker_id]
            worker.flights[attempt_id] = flight
            worker.send(link.Submit(flight.transcript.remainder(attempt_id), moved))
        elif not ready and (moved or len(self._parked) < self._max_requests):
            wait_s = self._failover.worker_wait_s
            error = Unavailable(f"No worker for {self.name!r} was ready within {wait_s:g} seconds.")
            self._parked[flight] = asyncio.get_running_loop().call_later(
                wait_s, self._end, flight, error
            )
        else:
            self._end(flight, Overloaded(f"The queue for {self.name!r} is full; try again soon."))

    def _advance(self, flight: Flight, output: Output) -> None:
        attempt, transcript = flight.attempt, flight.transcript
        assert attempt
        if not attempt.answered:
            attempt.answered, flight.suspicion = True, 0
            self.balancer.first_token(attempt.booking)
        try:
            transcript.record(output)
        except RequestError as error:
            self._end(flight, error)
            return
        self._meter.output(flight, output, attempt.booking.cached_tokens)
        flight.put(output)
        if output.finished:
            self._withdraw(flight, transcript.tokens)
            self._end(flight, finished=True)

    def _fail(self, flight: Flight, worker: Connection, error: RequestError) -> None:
        if isinstance(error, Overloaded):  # other routers have filled it
            flight.refused_by.add(worker.id)
            self._withdraw(flight)
            self._place(flight)
        elif isinstance(error, Unavailable):
            self._move(flight)
        else:
            self._end(flight, error)

    def _move(self, flight: Flight) -> None:
        self._withdraw(flight)
        if flight.moves >= self._failover.max_moves or flight.suspicion >= MAX_SUSPICION:
            message = f"The request was given up after the loss of {flight.moves + 1} workers."
            self._end(flight, Unavailable(message))
        else:
            flight.moves += 1
            flight.refused_by.clear()
            self._meter.failover()
            self._place(flight)

    def _withdraw(self, flight: Flight, output_tokens: int | None = None) -> None:
        """Take the flight off its worker. `output_tokens` says that it ran to its end there."""
        if attempt := flight.attempt:
            flight.attempt = None
            self.balancer.release(attempt.booking, output_tokens)
            if worker := self.fleet.workers.get(attempt.booking.worker_id):
                del worker.flights[attempt.id]
                if output_tokens is None:
                    worker.send(link.Cancel(attempt.id))

    def _end(
        self, flight: Flight, error: RequestError | None = None, *, finished: bool = False
    ) -> None:
        """With neither an error nor `finished`, the reader has gone."""
        if flight.ended:
            return
        self._withdraw(flight)
        if deadline := self._parked.pop(flight, None):
            deadline.cancel()
        flight.end(error)
        self._meter.ended(flight, error, finished)
