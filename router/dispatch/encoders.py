"""A router's way to the workers of one encoder. They keep no state, so any may take a request."""

import asyncio
import logging
import random
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ...configs.encoder import EncoderSettings
from ...configs.settings import FailoverSettings
from ...workers.common.fairness import admits
from ...workers.common.protocol.encoding import EmbedRequest, Encoded, EncoderRequest, RerankRequest
from ...workers.common.protocol.errors import RequestError, Unavailable
from ...workers.common.protocol.messages import Cancel, Embed, EncoderUpdate, Rerank, Tokenize
from .connection import EncoderConnection
from .dispatcher import Dispatcher, Movable
from .fleet import Discover
from .telemetry.encoder_metrics import CLIENT_LEFT, EncoderInstruments

logger = logging.getLogger(__name__)


class RoutedEncoderRequest(Movable):
    def __init__(self, request: EncoderRequest) -> None:
        self.request = request
        self.version = request.version if isinstance(request, RerankRequest) else ""
        self.attempt: tuple[EncoderConnection, str] | None = None  # its worker, and its id there
        self.answer: asyncio.Future[Encoded] = asyncio.get_running_loop().create_future()


class EncoderDispatcher(Dispatcher[EncoderConnection, RoutedEncoderRequest]):
    """Knows whether its model reranks, and its limit, once it has met a worker."""

    reranks: bool
    max_tokens: int
    version = ""  # of the worker that joined last

    def __init__(
        self,
        settings: EncoderSettings,
        failover: FailoverSettings,
        discover: Discover,
        instruments: EncoderInstruments,
        wake: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        super().__init__(settings.name, failover, EncoderConnection, discover, settings.workers)
        self._instruments = instruments
        self._max_requests = settings.workers * settings.max_waiting_requests
        self._held: set[RoutedEncoderRequest] = set()
        self._wake = wake
        self._waking: asyncio.Task | None = None
        self.on_join: Callable[[], None] = lambda: None
        instruments.start(self.name)

    async def start(self, restarted: bool = False) -> None:
        if not self._wake:  # or the search for workers would wake them
            await super().start(restarted)

    async def meet(self) -> None:
        if self._wake and not self._waking:
            self._waking = asyncio.create_task(self._wake_workers(self._wake))
        await super().meet()

    async def _wake_workers(self, wake: Callable[[], Awaitable[object]]) -> None:
        try:
            await wake()
        except Exception as error:
            logger.error("%s did not start: %s", self.name, str(error).strip().splitlines()[-1])
        await super().start(restarted=True)

    async def encode(self, request: EncoderRequest) -> Encoded:
        state, began, status = RoutedEncoderRequest(request), time.monotonic(), 500
        try:
            seated = (each.request.tenant for each in self._held)
            if not admits(request.tenant, seated, len(self._held), self._max_requests):
                raise self._overloaded()
            self._held.add(state)
            self._place(state)
            answer = await state.answer
            status = 200
        except RequestError as error:
            status = error.status
            raise
        except asyncio.CancelledError:
            status = CLIENT_LEFT
            raise
        finally:
            self._end(state, None)
            self._held.discard(state)
            self._instruments.requests.labels(self.name, status).inc()
        self._instruments.answered(self.name, answer, time.monotonic() - began)
        return answer

    def joined(self, worker: EncoderConnection, snapshot: EncoderUpdate) -> None:
        self.reranks, self.max_tokens = snapshot.status.reranks, snapshot.status.max_input_tokens
        self.version = snapshot.status.version
        self.on_join()
        super().joined(worker, snapshot)

    def heard(self, worker: EncoderConnection, update: EncoderUpdate) -> None:
        if update.request_id and (state := worker.requests.pop(update.request_id, None)):
            state.attempt = None
            if isinstance(update.error, Unavailable) and worker.trial is not None:
                self._move(state, counts=False)
            elif update.error:
                self._end(state, update.error)
            elif update.answer and not state.answer.done():
                state.answer.set_result(replace(update.answer, version=update.status.version))

    def _may_run(self, state: RoutedEncoderRequest, worker: EncoderConnection) -> bool:
        return state.version in ("", worker.status.version)

    def _has_old_version(self, state: RoutedEncoderRequest) -> bool:
        return bool(state.version)

    def _place(self, state: RoutedEncoderRequest) -> None:
        if not (ready := self._workers_for(state)):
            self._park(state)
            return
        worker, attempt_id, request = min(ready, key=_queue), secrets.token_hex(8), state.request
        state.attempt = worker, attempt_id
        if isinstance(request, EmbedRequest):
            self._send(worker, state, Embed(attempt_id, request))
        elif isinstance(request, RerankRequest):
            self._send(worker, state, Rerank(attempt_id, request))
        else:
            self._send(worker, state, Tokenize(attempt_id, request))

    def _moving(self, state: RoutedEncoderRequest) -> None:
        self._instruments.failovers.labels(self.name).inc()

    def _withdraw(self, state: RoutedEncoderRequest) -> None:
        if state.attempt:
            (worker, attempt_id), state.attempt = state.attempt, None
            del worker.requests[attempt_id]
            worker.send(Cancel(attempt_id))

    def _end(self, state: RoutedEncoderRequest, error: RequestError | None) -> None:
        self._withdraw(state)
        self._unpark(state)
        if error and not state.answer.done():
            state.answer.set_exception(error)


def _queue(worker: EncoderConnection) -> tuple[int, int, float]:
    """Its status covers all routers' requests, but not yet those just sent."""
    requests = max(worker.status.requests, len(worker.requests))
    return requests, worker.status.waiting_tokens, random.random()
