"""Steps an engine on a thread of its own, for a worker or for the offline `LLM`."""

import gc
import logging
from collections.abc import Callable
from concurrent.futures import Future
from hashlib import sha256
from threading import Condition, Thread
from time import monotonic
from traceback import clear_frames, extract_tb
from typing import Any, NamedTuple

from ..cache.tiers.tier_set import DEVICE
from ..cache.tiers.tiers import Tiers
from ..common.protocol.errors import Unavailable
from ..common.protocol.events import CacheEvents, Load, Stats
from ..common.protocol.outputs import Output
from ..common.protocol.requests import Request
from .engine import Engine
from .reported import Reported
from .sampling.request_state import RequestState

logger = logging.getLogger(__name__)

_OVERRUN = 3  # a step has not stalled until it has taken so many times as long as predicted


class _Call(NamedTuple):
    work: Callable[[Any], Any]
    future: Future


_Message = RequestState | str | _Call | None  # a string cancels that request, and None only wakes


class EngineLoop:
    """Any thread may call these methods, and only `stop` waits for a step.

    `deliver` runs on the engine's thread with each step's outputs, if need be none. By then the
    next step is scheduled, and `drain` tells of what that admitted. `done` is set when the thread
    ends, with its exception if it died: unfinished requests then get no more outputs.
    """

    def __init__(self, engine: Engine, deliver: Callable[[list[Output]], None]) -> None:
        self.worker_info, self.moves_pages = engine.worker_info, isinstance(engine.tiers, Tiers)
        self.done: Future[None] = Future()
        self._engine: Engine | None = engine
        self._deliver = deliver
        self._thread = Thread(target=self._run, name="engine", daemon=True)
        self._outputs: list[Output] = []  # of the last step
        self._settled = True  # the engine is idle, and the last delivery has said so
        self._last_stats = engine.stats
        self._expected_s = [0.0, 0.0]  # of the last two steps, since both may be in flight
        self._wake = Condition()  # guards the fields below
        self._inbox: list[_Message] = []
        self._stopping = False
        self._busy_since: float | None = None
        self._load = engine.load()
        self._reported = Reported()
        engine.tiers.on_wake = lambda: self._post(None)
        self._collect_events()

    @property
    def stats(self) -> Stats:
        return engine.stats if (engine := self._engine) else self._last_stats

    @property
    def crash(self) -> str | None:
        """A digest of the exception that ended the loop: its type, its message and its line."""
        if not (self.done.done() and (error := self.done.exception())):
            return None
        raised_at = extract_tb(error.__traceback__)[-1]
        described = ascii((type(error), str(error), raised_at.name, raised_at.lineno))
        return sha256(described.encode()).hexdigest()

    def limit_steps(self, stall_timeout_s: float) -> None:
        """Before `start`. Steps are then sized to end well within that time."""
        self._live_engine().scheduler.pace.stall_timeout_s = stall_timeout_s

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Drop every request and the engine. If nobody else holds that, its memory is freed."""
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
        self._last_stats, self._engine = self.stats, None
        gc.collect()  # recordings and sequences refer back to their owners

    def prepare(self, request: Request) -> RequestState:
        return self._live_engine().prepare(request)

    def submit(self, search: RequestState) -> None:
        self._post(search)

    def cancel(self, request_id: str) -> None:
        self._post(request_id)

    def call(self, work: Callable[[Any], Any]) -> Future:
        """Run `work` on the tiers, between steps. Once it is done, `drain` tells what changed."""
        self._post(call := _Call(work, Future()))
        return call.future

    def reset(self, tenant: str | None) -> Future[Future[None]]:
        """Forget what is cached of one tenant, or of all. The inner future waits for the disk."""

        def work(tiers: Tiers) -> Future[None]:
            engine = self._live_engine()
            engine.speculator.reset(tenant)
            engine.runner.forget_images()  # of every tenant, since they are kept by salt
            return tiers.reset(tenant)

        return self.call(work)

    def healthy(self, stall_s: float) -> bool:
        """Whether the loop is alive, and has not been in one step for longer than `stall_s`.

        A step that was predicted to be long gets more time, as a single row cannot be split.
        """
        stall_s = max(stall_s, _OVERRUN * max(self._expected_s))
        since = self._busy_since
        alive = self._thread.is_alive() and not self.done.done()
        return alive and (since is None or monotonic() - since < stall_s)

    def drain(self) -> tuple[CacheEvents, Load, dict[str, CacheEvents]]:
        """The device's events, the load, and the other tiers' events."""
        with self._wake:
            by_tier = self._reported.drain()
            return by_tier.pop(DEVICE, CacheEvents()), self._load, by_tier

    def snapshot(self) -> tuple[CacheEvents, dict[str, CacheEvents]]:
        """All that the drains so far have told of."""
        with self._wake:
            by_tier = self._reported.snapshot()
            return by_tier.pop(DEVICE, CacheEvents()), by_tier

    def _live_engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise Unavailable("The engine has stopped.")
        return engine

    def _post(self, message: _Message) -> None:
        with self._wake:
            if (engine := self._engine) and not self._stopping and not self.done.done():
                self._inbox.append(message)
                self._wake.notify()
                engine.tiers.interrupt()
                return
        _refuse(message)

    def _run(self) -> None:
        try:
            while self._await_work():
                self._receive()
                self._outputs = self._live_engine().step(self._meanwhile)
        except Exception as error:
            logger.exception("The engine failed, and can serve no more")
            clear_frames(error.__traceback__)  # or `done` would keep the engine's memory
            self.done.set_exception(error)
        else:
            self.done.set_result(None)

    def _await_work(self) -> bool:
        with self._wake:
            if self._settled:
                self._busy_since = None
                self._wake.wait_for(lambda: self._inbox or self._stopping)
            self._busy_since = monotonic()
            return not self._stopping

    def _meanwhile(self) -> None:
        engine = self._live_engine()
        self._collect_events()
        expected_s = engine.scheduler.pace.expected_s(
            self._load.decoding, self._load.context_tokens
        )
        self._expected_s = [self._expected_s[-1], expected_s]
        self._settled = engine.idle and not engine.tiers.busy
        self._deliver(self._outputs)
        self._receive()

    def _collect_events(self) -> None:
        engine = self._live_engine()
        by_tier = {DEVICE: engine.scheduler.pool.drain_events(), **engine.tiers.drain_events()}
        load = engine.load()
        with self._wake:
            self._reported.extend(by_tier)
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
                self._answer(message)

    def _answer(self, call: _Call) -> None:
        try:
            result = call.work(self._live_engine().tiers)
        except Exception as error:
            call.future.set_exception(error)
            raise
        self._collect_events()
        call.future.set_result(result)


def _refuse(message: _Message) -> None:
    if isinstance(message, _Call) and message.future.set_running_or_notify_cancel():
        message.future.set_exception(Unavailable("The engine has stopped."))
