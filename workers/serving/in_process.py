"""Workers in the caller's own process, where nothing is serialised and nothing fails over."""

import asyncio
import math
import threading
from collections import defaultdict
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Self

from ..common.protocol.encoding import Encoded, EncoderRequest
from ..common.protocol.errors import RequestError, Unavailable
from ..common.protocol.outputs import Output
from ..common.protocol.requests import Request
from ..common.protocol.version import FrontendVersion
from ..common.protocol.worker_info import WorkerInfo
from ..common.transport.stream import OutputStream, timed_out
from ..engine.engine import Engine
from ..engine.loop import EngineLoop
from .preparation import prepare

if TYPE_CHECKING:
    from ..embedding.worker import EncoderWorker

WORKER_ID = "local"
HEALTH_POLL_S = 0.25


class InProcessGenerator:
    """Serves a front end from one engine. Any number of event loops may use it at once."""

    def __init__(self, engine: Engine, stall_timeout_s: float = math.inf) -> None:
        self.loop = EngineLoop(engine, self._deliver)
        self._stall_timeout_s = stall_timeout_s
        self._streams: dict[str, OutputStream] = {}  # of the unfinished requests
        self._numbers = count()
        self._failure: str | None = None
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="engine-watchdog", daemon=True)
        self.loop.start()
        self._watchdog.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Fail the unfinished requests, and let go of the engine. Safe to call twice."""
        self._closed.set()
        self._watchdog.join()
        self._fail_all("The engine has been closed.")
        if self.loop.done.done() or self.loop.healthy(self._stall_timeout_s):
            self.loop.stop()  # This would never return if the engine had stalled.

    def session(self, frontend: FrontendVersion) -> Self:
        """Return the generator for a front end of this version, or raise if the model differs."""
        if not self.loop.worker_info.matches(frontend):
            raise Unavailable("The model's files changed while it was being loaded; load it again.")
        return self

    async def worker_info(self) -> WorkerInfo:
        return self.loop.worker_info

    async def generate(self, request: Request, timeout_s: float | None) -> OutputStream:
        """Return the request's stream once the engine has accepted it, or raise its refusal."""
        # The engine gets an id of its own, so that callers' ids may repeat.
        engine_id = f"{request.id}/{next(self._numbers)}"
        stream = OutputStream(request.id, timeout_s, lambda _, error: self._abort(engine_id, error))
        self._streams[engine_id] = stream
        admission = None
        # This is read after the stream is listed, so either this or `_fail_all` ends the stream.
        if self._failure:
            self._abort(engine_id, Unavailable(self._failure))
        else:
            admission = asyncio.create_task(self._admit(replace(request, id=engine_id)))
        try:
            await stream.accepted()
        finally:
            if admission:
                admission.cancel()  # If it is still running, nobody waits for it any more.
        return stream

    async def _admit(self, request: Request) -> None:
        try:
            state = await prepare(self.loop, request)
        except RequestError as error:
            self._abort(request.id, error)
            return
        if stream := self._streams.get(request.id):  # The request may have ended meanwhile.
            self.loop.submit(state)
            stream.accept(WORKER_ID)

    def _abort(self, engine_id: str, error: RequestError | None) -> None:
        if stream := self._streams.pop(engine_id, None):
            self.loop.cancel(engine_id)
            stream.end(error)

    def _deliver(self, outputs: list[Output]) -> None:
        """Pass outputs to their streams from any thread, waking each event loop only once."""
        by_event_loop: dict[asyncio.AbstractEventLoop, list[Output]] = defaultdict(list)
        for output in outputs:
            if stream := self._streams.get(output.request_id):
                by_event_loop[stream.event_loop].append(output)
        for event_loop, loop_outputs in by_event_loop.items():
            try:
                event_loop.call_soon_threadsafe(self._feed_streams, loop_outputs)
            except RuntimeError:  # The event loop was closed with streams still open.
                for output in loop_outputs:
                    self._streams.pop(output.request_id, None)
                    self.loop.cancel(output.request_id)

    def _feed_streams(self, outputs: list[Output]) -> None:
        for output in outputs:
            engine_id = output.request_id
            if output.error:
                self._abort(engine_id, output.error)
            elif stream := self._streams.get(engine_id):
                stream.put(output)
                if output.finished:
                    del self._streams[engine_id]
                    stream.end(None)

    def _watch(self) -> None:
        while not self._closed.wait(HEALTH_POLL_S):
            if not self.loop.healthy(self._stall_timeout_s):
                self._fail_all("The engine has died or stalled; its log has the cause.")
                return

    def _fail_all(self, reason: str) -> None:
        self._failure = reason
        ids = list(self._streams)
        self._deliver(
            [Output(engine_id, finished=True, error=Unavailable(reason)) for engine_id in ids]
        )


class InProcessEncoder:
    """Serves a front end from one encoder. One event loop at a time may use it."""

    def __init__(self, worker: "EncoderWorker", stall_timeout_s: float = math.inf) -> None:
        self.worker = worker
        self.reranks = worker.model.recipe.reranks
        self._stall_timeout_s = stall_timeout_s
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Fail the unfinished requests, and wait for the pass in progress. Safe to call twice."""
        self._closed = True
        self.worker.close(wait=self.worker.healthy(self._stall_timeout_s))

    async def encode(self, request: EncoderRequest, timeout_s: float | None = None) -> Encoded:
        """Encode a request. Cancelling the call drops the inputs that have not yet run."""
        self._check()
        answer = asyncio.create_task(self.worker.encode(request))
        try:
            async with asyncio.timeout(timeout_s):
                while True:
                    finished, _ = await asyncio.wait([answer], timeout=HEALTH_POLL_S)
                    if finished:
                        break
                    self._check()
        except TimeoutError:
            raise timed_out() from None
        finally:
            answer.cancel()
        return answer.result()

    def _check(self) -> None:
        if self._closed:
            raise Unavailable("The encoder has been closed.")
        if not self.worker.healthy(self._stall_timeout_s):
            raise Unavailable("The encoder has stalled or keeps failing; its log has the cause.")
