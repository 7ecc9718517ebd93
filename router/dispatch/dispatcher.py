"""What becomes of a request whose worker is lost, or that finds none: one rule for all models."""

import asyncio
import logging
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from ...configs.settings import FailoverSettings
from ...workers.common.protocol.errors import Overloaded, RequestError, Unavailable
from ...workers.common.protocol.messages import Embed, Generate, Quarantine, Rerank, Tokenize
from .fleet import Discover, Fleet, Worker

logger = logging.getLogger(__name__)

MAX_SUSPICION = 3  # before the last of these losses, a request is run alone
RESTART_S = 2.0


class Movable:
    moves = 0
    was_moved = False  # even if only to let a suspect run alone, which `moves` does not count
    suspicion = 0  # workers that were lost with it, and with little progress between
    crashes: tuple[str | None, ...] = ()  # the exception that each of those reported, if any

    @property
    def runs_alone(self) -> bool:
        return self.suspicion >= MAX_SUSPICION - 1

    @property
    def reproduces_a_crash(self) -> bool:
        """Whether every one of those workers reported the same exception from its engine.

        A worker that is killed, stalls or is cut off reports none: its loss proves nothing.
        """
        return None not in self.crashes and len(set(self.crashes)) == 1


State = TypeVar("State", bound=Movable)


class Dispatcher(ABC, Generic[Worker, State]):
    """Places each request of one model on a worker, and on another if that one is lost."""

    def __init__(
        self,
        name: str,
        failover: FailoverSettings,
        kind: type[Worker],
        discover: Discover,
        workers: int,
    ) -> None:
        self.name = name
        self.fleet = Fleet(kind, discover, workers, self)
        self._failover = failover
        self._parked: dict[State, asyncio.TimerHandle] = {}  # until a worker is ready
        self._met = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return bool(self.fleet.ready)

    async def start(self, restarted: bool = False) -> None:
        """A router that replaces another waits for no worker that is not ready already."""
        await (self.fleet.start(0, RESTART_S) if restarted else self.fleet.start())

    async def meet(self) -> None:
        """Return once any worker has told what the model is like."""
        if not self._met.is_set():
            try:
                await asyncio.wait_for(self._met.wait(), self._failover.worker_wait_s)
            except TimeoutError:
                raise self._no_worker() from None

    def stop(self) -> None:
        self.fleet.stop()

    def end_all(self, error: RequestError) -> None:
        """End every request that is at a worker or is waiting for one."""
        placed = [state for worker in self.connections() for state in worker.requests.values()]
        for state in [*self._parked, *placed]:
            self._end(state, error)

    def connections(self) -> list[Worker]:
        return list(self.fleet.workers.values())

    def workers(self) -> list[dict[str, Any]]:
        """As entries of /workers."""
        return [{"model": self.name} | worker.describe() for worker in self.connections()]

    def joined(self, worker: Worker, snapshot: Any) -> None:
        self._met.set()
        self._review_parked()

    @abstractmethod
    def heard(self, worker: Worker, update: Any) -> None: ...

    def lost(self, worker: Worker) -> None:
        """Any request may have killed it, unless it was draining or had one running alone."""
        for attempt_id, state in list(worker.requests.items()):
            was_alone = attempt_id == worker.trial and not worker.draining
            if was_alone or (worker.trial is None and not worker.draining):
                self._suspect(state, worker)
            if was_alone and state.suspicion >= MAX_SUSPICION:
                error = self._given_up(state, ", the last while it ran alone")
                error.harmful = state.reproduces_a_crash
                self._end(state, error)
            else:
                self._move(state, counts=was_alone or worker.trial is None)
        self._review_parked()

    @abstractmethod
    def _may_run(self, state: State, worker: Worker) -> bool:
        """Whether the worker has a version of the model that the request can use."""

    @abstractmethod
    def _has_old_version(self, state: State) -> bool:
        """Whether the request needs a version that a worker which starts now may not have."""

    @abstractmethod
    def _place(self, state: State) -> None:
        """Send the request to a worker, park it or end it."""

    @abstractmethod
    def _withdraw(self, state: State) -> None:
        """Take the request off its worker, if it has one."""

    @abstractmethod
    def _end(self, state: State, error: RequestError | None) -> None: ...

    @abstractmethod
    def _moving(self, state: State) -> None:
        """Count a failover."""

    def _suspect(self, state: State, worker: Worker) -> None:
        state.crashes = (*state.crashes[: state.suspicion], worker.crash)
        state.suspicion += 1

    def _workers_for(self, state: State) -> list[Worker]:
        """Every router sends its suspects to the same worker, and all else past it."""
        ready = [worker for worker in self.fleet.ready if self._may_run(state, worker)]
        if ready and state.runs_alone:
            return [min(ready, key=lambda worker: (worker.trial is None, worker.id))]
        return [worker for worker in ready if worker.trial is None] or ready

    def _send(
        self, worker: Worker, state: State, command: Generate | Embed | Rerank | Tokenize
    ) -> None:
        worker.requests[command.request_id] = state
        try:
            worker.send(Quarantine(command.request_id, command) if state.runs_alone else command)
        except (TypeError, ValueError):
            logger.exception("Request %s could not be packed.", command.request_id)
            self._end(state, RequestError("The request could not be sent to a worker."))

    def _move(self, state: State, counts: bool) -> None:
        self._withdraw(state)
        if counts and state.moves >= self._failover.max_moves:
            self._end(state, self._given_up(state))
        else:
            state.moves += counts
            state.was_moved = True
            self._moving(state)
            self._place(state)

    def _given_up(self, state: State, how: str = "") -> Unavailable:
        return Unavailable(
            f"The request was given up after the loss of {state.moves + 1} workers{how}."
        )

    def _park(self, state: State) -> None:
        if self._is_stranded(state):
            self._end(state, self._version_gone())
        else:
            loop, wait_s = asyncio.get_running_loop(), self._failover.worker_wait_s
            self._parked[state] = loop.call_later(wait_s, self._stop_waiting, state)

    def _review_parked(self) -> None:
        """Requests that still have no worker keep their deadlines."""
        for state in list(self._parked):
            if self._workers_for(state):
                self._unpark(state)
                self._place(state)
            elif self._is_stranded(state):
                self._end(state, self._version_gone())

    def _is_stranded(self, state: State) -> bool:
        """For a request that no ready worker may run: whether no other worker is expected."""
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
