"""Runs an engine on a thread of its own."""

import logging
from collections.abc import Callable
from threading import Condition, Thread
from time import monotonic

from ..cache.changes import ChangeLog
from ..protocol.events import CacheEvents, Load, Stats
from ..protocol.outputs import Output
from ..protocol.requests import Request
from .engine import Engine
from .search.base import Search

logger = logging.getLogger(__name__)


class EngineLoop:
    """Any thread may call these methods, and none waits for a step.

    `deliver` runs on the engine's thread with each step's outputs, if need be none. By then the
    next step is scheduled, and `drain` tells of what that admitted.
    """

    def __init__(self, engine: Engine, deliver: Callable[[list[Output]], None]) -> None:
        self.engine = engine
        self._deliver = deliver
        self._thread = Thread(target=self._run, name="engine", daemon=True)
        self._wake = Condition()  # guards the fields below
        self._inbox: list[Search | str] = []  # a string cancels the request with that id
        self._stopping = False
        self._busy_since: float | None = None
        self._load = engine.load()
        self._changes = ChangeLog()
        self._held: set[bytes] = set()  # as of the last drain

    @property
    def stats(self) -> Stats:
        return self.engine.stats

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._wake:
            self._stopping = True
            self._wake.notify()
        self._thread.join()

    def prepare(self, request: Request) -> Search:
        return self.engine.prepare(request)

    def submit(self, search: Search) -> None:
        self._post(search)

    def cancel(self, request_id: str) -> None:
        self._post(request_id)

    def healthy(self, stall_s: float) -> bool:
        """Whether the loop is alive, and has not been in one step for longer than `stall_s`."""
        since = self._busy_since
        return self._thread.is_alive() and (since is None or monotonic() - since < stall_s)

    def drain(self) -> tuple[CacheEvents, Load]:
        with self._wake:
            events = self._changes.drain()
            self._held.difference_update(events.removed)
            self._held.update(events.stored)
            return events, self._load

    def snapshot(self) -> CacheEvents:
        with self._wake:
            return CacheEvents(stored=tuple(self._held))

    def _post(self, message: Search | str) -> None:
        with self._wake:
            self._inbox.append(message)
            self._wake.notify()

    def _run(self) -> None:
        outputs: list[Output] = []
        try:
            while self._receive(wait=self.engine.idle and not outputs):
                plan = self.engine.scheduler.schedule()
                events, load = self.engine.scheduler.pool.drain_events(), self.engine.load()
                with self._wake:
                    self._changes.extend(events)
                    self._load = load
                self._deliver(outputs)
                outputs = self.engine.run(plan)
        except Exception:
            logger.exception("The engine failed, and its worker can serve no more")

    def _receive(self, wait: bool) -> bool:
        with self._wake:
            if wait:
                self._busy_since = None
                self._wake.wait_for(lambda: self._inbox or self._stopping)
            self._busy_since = monotonic()
            messages, self._inbox = self._inbox, []
        for message in messages:
            if isinstance(message, Search):
                self.engine.add(message)
            else:
                self.engine.cancel(message)
        return not self._stopping
