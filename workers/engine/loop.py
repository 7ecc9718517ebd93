"""Steps an engine on a thread of its own, for a worker or for the offline `LLM`."""

import gc
import logging
from collections.abc import Callable
from concurrent.futures import Future
from threading import Condition, Thread
from time import monotonic
from traceback import clear_frames

from ..cache.changes import ChangeLog
from ..protocol.errors import Unavailable
from ..protocol.events import CacheEvents, Load, Stats
from ..protocol.outputs import Output
from ..protocol.requests import Request
from .engine import Engine
from .search.base import Search

logger = logging.getLogger(__name__)


class EngineLoop:
    """Any thread may call these methods, and only `stop` waits for a step.

    `deliver` runs on the engine's thread with each step's outputs, if need be none. By then the
    next step is scheduled, and `drain` tells of what that admitted. `done` is set when the thread
    ends, with its exception if it died: unfinished requests then get no more outputs.
    """

    def __init__(self, engine: Engine, deliver: Callable[[list[Output]], None]) -> None:
        self.card = engine.card
        self.done: Future[None] = Future()
        self._engine: Engine | None = engine
        self._deliver = deliver
        self._thread = Thread(target=self._run, name="engine", daemon=True)
        self._outputs: list[Output] = []  # of the last step
        self._settled = True  # the engine is idle, and the last delivery has said so
        self._last_stats = engine.stats
        self._wake = Condition()  # guards the fields below
        self._inbox: list[Search | str] = []  # a string cancels the request with that id
        self._stopping = False
        self._busy_since: float | None = None
        self._load = engine.load()
        self._changes = ChangeLog()
        self._held: set[bytes] = set()  # as of the last drain

    @property
    def stats(self) -> Stats:
        return engine.stats if (engine := self._engine) else self._last_stats

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Drop every request and the engine. If nobody else holds that, its memory is freed."""
        with self._wake:
            self._stopping = True
            self._inbox.clear()
            self._wake.notify()
        if self._thread.is_alive():
            self._thread.join()
        self._last_stats, self._engine = self.stats, None
        gc.collect()  # recordings and sequences refer back to their owners

    def prepare(self, request: Request) -> Search:
        return self._live_engine().prepare(request)

    def submit(self, search: Search) -> None:
        self._post(search)

    def cancel(self, request_id: str) -> None:
        self._post(request_id)

    def healthy(self, stall_s: float) -> bool:
        """Whether the loop is alive, and has not been in one step for longer than `stall_s`."""
        since = self._busy_since
        alive = self._thread.is_alive() and not self.done.done()
        return alive and (since is None or monotonic() - since < stall_s)

    def drain(self) -> tuple[CacheEvents, Load]:
        with self._wake:
            events = self._changes.drain()
            self._held.difference_update(events.removed)
            self._held.update(events.stored)
            return events, self._load

    def snapshot(self) -> CacheEvents:
        with self._wake:
            return CacheEvents(stored=tuple(self._held))

    def _live_engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise Unavailable("The engine has stopped.")
        return engine

    def _post(self, message: Search | str) -> None:
        with self._wake:
            if not self._stopping:
                self._inbox.append(message)
                self._wake.notify()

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
        events, load = engine.scheduler.pool.drain_events(), engine.load()
        with self._wake:
            self._changes.extend(events)
            self._load = load
        self._settled = engine.idle
        self._deliver(self._outputs)
        self._receive()

    def _receive(self) -> None:
        with self._wake:
            messages, self._inbox = self._inbox, []
        for message in messages:
            self._settled = False
            if isinstance(message, Search):
                self._live_engine().add(message)
            else:
                self._live_engine().cancel(message)
