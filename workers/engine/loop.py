"""Steps an engine on a thread of its own, for a worker or for the offline `LLM`."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from hashlib import sha256
from threading import Condition, Thread
from time import monotonic
from traceback import clear_frames, extract_tb
from typing import NamedTuple, Protocol, TypeVar

from ..cache.changes import ChangeLog
from ..cache.tiers.tier_set import DEVICE
from ..common.protocol.errors import Unavailable
from ..common.protocol.events import CacheEvents, Load, Stats
from ..common.protocol.outputs import Output
from ..common.protocol.requests import Request
from .engine import Engine
from .sampling.request_state import RequestState

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

_OVERRUN = 3  # A step has not stalled until it has taken this many times as long as predicted.


class EngineCommand(Protocol[Result_co]):
    """One operation on the engine. Its class holds the arguments as fields."""

    def run(self, engine: Engine) -> Result_co:
        """Carry out the command on the engine's thread.

        No step is being launched or committed meanwhile, but one may be scheduled, or in flight on
        a device. Every request waits, so a slow operation returns a future instead of blocking. An
        exception ends the engine, because the command may have left its state half changed.
        """


class _PendingCommand(NamedTuple):
    command: EngineCommand
    future: Future
    slow: bool


# A string is the id of a request to cancel. None only wakes the engine's thread.
_Message = RequestState | str | _PendingCommand | None


class _EventLog:
    """The cache events that routers have yet to be sent, and the blocks that they know of."""

    def __init__(self) -> None:
        self._unsent: dict[str, ChangeLog] = defaultdict(ChangeLog)
        self._reported: dict[str, set[bytes]] = defaultdict(set)  # as of the last drain

    def extend(self, by_tier: Mapping[str, CacheEvents]) -> None:
        for tier, events in by_tier.items():
            self._unsent[tier].extend(events)

    def drain(self) -> dict[str, CacheEvents]:
        by_tier = {tier: changes.drain() for tier, changes in self._unsent.items()}
        for tier, events in by_tier.items():
            self._reported[tier].difference_update(events.removed)
            self._reported[tier].update(events.stored)
        return {tier: events for tier, events in by_tier.items() if events.stored or events.removed}

    def snapshot(self) -> dict[str, CacheEvents]:
        return {
            tier: CacheEvents(stored=tuple(hashes))
            for tier, hashes in self._reported.items()
            if hashes
        }


class EngineLoop:
    """Steps an engine on its own thread. Any thread may call the methods.

    Only `stop` waits for a step. `deliver` runs on the engine's thread with each step's outputs,
    which may be an empty list. By then the next step is scheduled, so `drain` covers the requests
    that it admitted.

    `done` completes when the thread ends, with its exception if it crashed. Unfinished requests
    then get no more outputs.
    """

    def __init__(self, engine: Engine, deliver: Callable[[list[Output]], None]) -> None:
        self.worker_info = engine.worker_info
        self.moves_pages = engine.tiers.moves_pages
        self.done: Future[None] = Future()
        self._engine: Engine | None = engine
        self._deliver = deliver
        self._thread = Thread(target=self._run, name="engine", daemon=True)
        self._outputs: list[Output] = []  # of the last step
        self._settled = True  # whether the engine is idle, and the last delivery has reported that
        self._last_stats = engine.stats
        self._expected_s = [0.0, 0.0]  # of the last two steps, since both may be in flight
        self._wake = Condition()  # guards the fields below
        self._inbox: list[_Message] = []
        self._stopping = False
        self._busy_since: float | None = None
        self._load = engine.load()
        self._events = _EventLog()
        engine.tiers.on_wake = lambda: self._post(None)
        self._collect_events()

    @property
    def stats(self) -> Stats:
        engine = self._engine  # Another thread may drop it at any moment.
        return engine.stats if engine else self._last_stats

    @property
    def crash(self) -> str | None:
        """A digest of the type, message and line of the exception that ended the loop, if any."""
        error = self.done.exception() if self.done.done() else None
        if error is None:
            return None
        raised_at = extract_tb(error.__traceback__)[-1]
        described = ascii((type(error), str(error), raised_at.name, raised_at.lineno))
        return sha256(described.encode()).hexdigest()

    def limit_steps(self, stall_timeout_s: float) -> None:
        """Have steps sized to end well within the stall timeout. Call this before `start`."""
        self._live_engine().scheduler.chunk_sizer.stall_timeout_s = stall_timeout_s

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Drop every request and the engine, whose memory is freed unless others hold it."""
        with self._wake:
            self._stopping = True
            dropped, self._inbox = self._inbox, []
            self._wake.notify()
        for message in dropped:
            _refuse(message)
        if self._thread.is_alive():
            self._thread.join()
        if self._engine:
            self._engine.tiers.close(flush=self.done.done() and not self.done.exception())
        self._last_stats = self.stats
        self._engine = None
        gc.collect()  # Recorded kernel launches and sequences refer back to their owners.

    def prepare(self, request: Request) -> RequestState:
        """Do a request's slow and fallible work on the calling thread, before `submit`."""
        return self._live_engine().prepare(request)

    def submit(self, state: RequestState) -> None:
        self._post(state)

    def cancel(self, request_id: str) -> None:
        self._post(request_id)

    def execute(self, command: EngineCommand[Result], slow: bool = False) -> Future[Result]:
        """Run a command between two steps. Once it is done, `drain` reports what it changed.

        The time that a `slow` command takes does not count as a stall.
        """
        future: Future[Result] = Future()
        self._post(_PendingCommand(command, future, slow))
        return future

    def healthy(self, stall_s: float) -> bool:
        """Whether the loop is alive, and has not been in one step for longer than `stall_s`.

        A step that was predicted to be long gets more time, as a single row cannot be split.
        """
        stall_s = max(stall_s, _OVERRUN * max(self._expected_s))
        since = self._busy_since
        alive = self._thread.is_alive() and not self.done.done()
        return alive and (since is None or monotonic() - since < stall_s)

    def drain(self) -> tuple[CacheEvents, Load, dict[str, CacheEvents]]:
        """Return the device's new cache events, the load, and the other tiers' new events."""
        with self._wake:
            by_tier = self._events.drain()
            return by_tier.pop(DEVICE, CacheEvents()), self._load, by_tier

    def snapshot(self) -> tuple[CacheEvents, dict[str, CacheEvents]]:
        """Return the blocks on the device and in the other tiers, as of the last `drain`."""
        with self._wake:
            by_tier = self._events.snapshot()
            return by_tier.pop(DEVICE, CacheEvents()), by_tier

    def _live_engine(self) -> Engine:
        engine = self._engine
        if engine is None:
            raise Unavailable("The engine has stopped.")
        return engine

    def _post(self, message: _Message) -> None:
        with self._wake:
            engine = self._engine
            if engine and not self._stopping and not self.done.done():
                self._inbox.append(message)
                self._wake.notify()
                engine.tiers.interrupt()
                return
        _refuse(message)

    def _run(self) -> None:
        try:
            while self._await_work():
                self._receive()
                self._step()
        except Exception as error:
            logger.exception("The engine failed, and can serve no more")
            clear_frames(error.__traceback__)  # Otherwise `done` keeps the engine's memory.
            self.done.set_exception(error)
        else:
            self.done.set_result(None)

    def _await_work(self) -> bool:
        """Sleep while the engine is idle. Return False when the loop should end."""
        with self._wake:
            if self._settled:
                self._busy_since = None
                self._wake.wait_for(lambda: self._inbox or self._stopping)
            self._busy_since = monotonic()
            return not self._stopping

    def _step(self) -> None:
        engine = self._live_engine()
        engine.schedule()
        if engine.asynchronous:  # The device computes while this thread delivers.
            engine.submit()
            self._deliver_and_receive()
        else:  # On the CPU `submit` blocks, and the last step's tokens must not wait for it.
            self._deliver_and_receive()
            engine.submit()
        self._outputs = engine.commit()

    def _deliver_and_receive(self) -> None:
        """Deliver the last step's outputs, then take in the messages that have come since."""
        engine = self._live_engine()
        self._collect_events()
        expected_s = engine.scheduler.chunk_sizer.expected_s(
            self._load.decoding, self._load.context_tokens
        )
        self._expected_s = [self._expected_s[-1], expected_s]
        self._settled = engine.idle and not engine.tiers.busy
        outputs, self._outputs = self._outputs, []
        self._deliver(outputs)
        self._receive()

    def _collect_events(self) -> None:
        engine = self._live_engine()
        by_tier = {DEVICE: engine.scheduler.pool.drain_events(), **engine.tiers.drain_events()}
        load = engine.load()
        with self._wake:
            self._events.extend(by_tier)
            self._load = load

    def _receive(self) -> None:
        with self._wake:
            messages, self._inbox = self._inbox, []
        for message in messages:
            self._settled = False
            if isinstance(message, RequestState):
                self._live_engine().add(message)
            elif isinstance(message, str):
                self._live_engine().cancel(message)
            elif message and message.future.set_running_or_notify_cancel():
                self._run_command(message)

    def _run_command(self, pending: _PendingCommand) -> None:
        engine = self._live_engine()
        if pending.slow:
            self._busy_since = None
        try:
            result = pending.command.run(engine)
        except Exception as error:
            pending.future.set_exception(error)
            raise
        if pending.slow:
            self._busy_since = monotonic()
        self.worker_info = engine.worker_info  # A weight update changes it.
        self._collect_events()
        pending.future.set_result(result)


def _refuse(message: _Message) -> None:
    """Fail a command that the engine will never run."""
    if isinstance(message, _PendingCommand) and message.future.set_running_or_notify_cancel():
        message.future.set_exception(Unavailable("The engine has stopped."))
