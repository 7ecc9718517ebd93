"""Failover and quarantine, as generating models and encoders share them.

A request whose worker is lost moves to another worker, and one that finds no worker is parked until
one is ready. A request that may be crashing workers is quarantined: it runs with no other request
beside it, and is given up if that worker is lost too.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from ...configs.settings import FailoverSettings
from ...workers.common.protocol.errors import Overloaded, RequestError, Unavailable
from ...workers.common.protocol.messages import Embed, Generate, Quarantine, Rerank, Tokenize
from .fleet import Discover, Fleet, Worker

logger = logging.getLogger(__name__)

# A request is given up once it is a suspect in this many workers' losses. It is quarantined before
# the last of them, so that the last crash can be no other request's.
MAX_SUSPECTED_LOSSES = 3
RESTART_S = 2.0  # how long a router that replaces another waits for its links


class FailoverState:
    """One request's history of failovers."""

    moves = 0  # the failovers that count towards `failover.max_moves`
    was_moved = False  # also true if it only made way for a quarantine, which `moves` leaves out
    suspected_losses = 0  # the workers that were lost with it, with little progress in between
    crashes: tuple[str | None, ...] = ()  # the exception that each of those workers reported

    @property
    def needs_quarantine(self) -> bool:
        """Whether the request has lost so many workers that it must run with no other request."""
        return self.suspected_losses >= MAX_SUSPECTED_LOSSES - 1

    @property
    def reproduces_a_crash(self) -> bool:
        """Whether every worker that was lost with the request reported the same exception.

        A worker that is killed, stalls or is cut off reports none, so its loss proves nothing.
        """
        return None not in self.crashes and len(set(self.crashes)) == 1


State = TypeVar("State", bound=FailoverState)


class Dispatcher(ABC, Generic[Worker, State]):
    """Assigns each request of one model to a worker, and to another if that one is lost.

    It is its fleet's `Observer`. A subclass chooses the workers and reads their answers.
    """

    def __init__(
        self,
        name: str,
        failover: FailoverSettings,
        connection_type: type[Worker],
        discover: Discover,
        workers: int,
    ) -> None:
        self.name = name
        self.fleet = Fleet(connection_type, discover, workers, self)
        self._failover = failover
        self._parked: dict[State, asyncio.TimerHandle] = {}  # requests that wait for a worker
        self._has_met_worker = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        """Whether some worker could take a new request."""
        return bool(self.fleet.ready)

    async def start(self, restarted: bool = False) -> None:
        """Connect to the workers. A `restarted` router waits only for those that are ready."""
        if restarted:
            await self.fleet.start(0, RESTART_S)
        else:
            await self.fleet.start()

    async def meet(self) -> None:
        """Wait until some worker has connected, so that the model's properties are known."""
        if not self._has_met_worker.is_set():
            try:
                await asyncio.wait_for(self._has_met_worker.wait(), self._failover.worker_wait_s)
            except TimeoutError:
                raise self._no_worker() from None

    def stop(self) -> None:
        self.fleet.stop()

    def end_all(self, error: RequestError) -> None:
        """End every request that is at a worker or is waiting for one."""
        assigned = [state for worker in self.connections() for state in worker.requests.values()]
        for state in [*self._parked, *assigned]:
            self._end(state, error)

    def connections(self) -> list[Worker]:
        """Return the link to every worker, including those that are draining."""
        return list(self.fleet.workers.values())

    def workers(self) -> list[dict[str, Any]]:
        """Return this model's entries in `GET /workers`."""
        return [{"model": self.name} | worker.describe() for worker in self.connections()]

    def on_joined(self, worker: Worker, snapshot: Any) -> None:
        """Give the parked requests a chance at a new worker."""
        self._has_met_worker.set()
        self._retry_parked()

    @abstractmethod
    def on_update(self, worker: Worker, update: Any) -> None:
        """Take in one update from a worker."""

    def on_lost(self, worker: Worker) -> None:
        """Move or give up each request of a lost worker.

        Every request there is suspected of having crashed it. If the worker was running a request
        in quarantine, only that request is, and if the worker was draining, none is.
        """
        for attempt_id, state in list(worker.requests.items()):
            was_quarantined = attempt_id == worker.quarantined and not worker.draining
            if was_quarantined or (worker.quarantined is None and not worker.draining):
                self._suspect(state, worker)
            if was_quarantined and state.suspected_losses >= MAX_SUSPECTED_LOSSES:
                error = self._given_up(state, ", the last while it ran alone")
                error.harmful = state.reproduces_a_crash
                self._end(state, error)
            else:
                self._move(state, counts=was_quarantined or worker.quarantined is None)
        self._retry_parked()

    @abstractmethod
    def _may_run(self, state: State, worker: Worker) -> bool:
        """Whether the worker has a version of the model that the request can use."""

    @abstractmethod
    def _has_old_version(self, state: State) -> bool:
        """Whether the request needs a version that a worker which starts now may not have."""

    @abstractmethod
    def _assign(self, state: State) -> None:
        """Send the request to a worker, park it or end it."""

    @abstractmethod
    def _withdraw(self, state: State) -> None:
        """Take the request off its worker, if it has one."""

    @abstractmethod
    def _end(self, state: State, error: RequestError | None) -> None:
        """End the request, with `error` if there is one."""

    @abstractmethod
    def _count_failover(self, state: State) -> None:
        """Count a failover."""

    def _suspect(self, state: State, worker: Worker) -> None:
        """Record that a worker was lost while it had this request."""
        # The slice drops the crashes from before the request was last cleared of suspicion.
        state.crashes = (*state.crashes[: state.suspected_losses], worker.crash)
        state.suspected_losses += 1

    def _workers_for(self, state: State) -> list[Worker]:
        """Return the workers to which a request may be sent now.

        All routers pick the same worker for quarantine. Other requests avoid that worker, unless it
        is the only one.
        """
        ready = [worker for worker in self.fleet.ready if self._may_run(state, worker)]
        if ready and state.needs_quarantine:
            return [min(ready, key=lambda worker: (worker.quarantined is None, worker.id))]
        return [worker for worker in ready if worker.quarantined is None] or ready

    def _send(
        self, worker: Worker, state: State, command: Generate | Embed | Rerank | Tokenize
    ) -> None:
        worker.requests[command.request_id] = state
        try:
            worker.send(
                Quarantine(command.request_id, command) if state.needs_quarantine else command
            )
        except (TypeError, ValueError):
            logger.exception("Request %s could not be packed.", command.request_id)
            self._end(state, RequestError("The request could not be sent to a worker."))

    def _move(self, state: State, counts: bool) -> None:
        """Fail a request over. `counts` says whether this counts towards `max_moves`."""
        self._withdraw(state)
        if counts and state.moves >= self._failover.max_moves:
            self._end(state, self._given_up(state))
        else:
            if counts:
                state.moves += 1
            state.was_moved = True
            self._count_failover(state)
            self._assign(state)

    def _given_up(self, state: State, how: str = "") -> Unavailable:
        return Unavailable(
            f"The request was given up after the loss of {state.moves + 1} workers{how}."
        )

    def _park(self, state: State) -> None:
        """Hold a request until a worker is ready for it, for at most `worker_wait_s`."""
        if self._is_stranded(state):
            self._end(state, self._version_gone())
        else:
            loop = asyncio.get_running_loop()
            wait_s = self._failover.worker_wait_s
            self._parked[state] = loop.call_later(wait_s, self._stop_waiting, state)

    def _retry_parked(self) -> None:
        """Assign the parked requests that now have a worker. The others keep their deadlines."""
        for state in list(self._parked):
            if self._workers_for(state):
                self._unpark(state)
                self._assign(state)
            elif self._is_stranded(state):
                self._end(state, self._version_gone())

    def _is_stranded(self, state: State) -> bool:
        """Whether a request that no ready worker may run cannot expect any other worker."""
        return self.fleet.is_full and self._has_old_version(state)

    def _stop_waiting(self, state: State) -> None:
        gone = self.fleet.ready and self._has_old_version(state)
        self._end(state, self._version_gone() if gone else self._no_worker())

    def _version_gone(self) -> Unavailable:
        return Unavailable(
            f"No worker has the version of {self.name!r} with which this request began, and "
            "another version cannot finish it; send the request again."
        )

    def _unpark(self, state: State) -> None:
        if deadline := self._parked.pop(state, None):
            deadline.cancel()

    def _no_worker(self) -> Unavailable:
        wait_s = self._failover.worker_wait_s
        return Unavailable(f"No worker for {self.name!r} was ready within {wait_s:g} seconds.")

    def _overloaded(self) -> Overloaded:
        return Overloaded(f"The queue for {self.name!r} is full; try again soon.")
