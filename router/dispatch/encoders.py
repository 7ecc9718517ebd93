"""Dispatches the requests of one encoder. Its workers keep no state, so any may take a request."""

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
from ..frontend.encoders import Encoder, frontend_class
from .connection import EncoderConnection
from .dispatcher import Dispatcher, FailoverState
from .fleet import Discover
from .telemetry.encoder_metrics import CLIENT_LEFT, EncoderInstruments

logger = logging.getLogger(__name__)


class RoutedEncoderRequest(FailoverState):
    """One request to an encoder, from its arrival until its answer."""

    def __init__(self, request: EncoderRequest) -> None:
        self.request = request
        # The version of the model that the request needs. It is empty if any version will do.
        self.version = request.version if isinstance(request, RerankRequest) else ""
        self.attempt: tuple[EncoderConnection, str] | None = None  # its worker, and its id there
        self.answer: asyncio.Future[Encoded] = asyncio.get_running_loop().create_future()


class EncoderDispatcher(Dispatcher[EncoderConnection, RoutedEncoderRequest]):
    """Sends each request of an encoder to the worker with the shortest queue.

    `kind` and `max_tokens` are set when the first worker connects. An encoder that starts on
    demand is given `wake`, which starts its workers.
    """

    reranks: bool
    kind: type[Encoder]  # the class of its front end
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
        self._unfinished: set[RoutedEncoderRequest] = set()
        self._wake = wake
        self._waking: asyncio.Task | None = None
        self.on_join: Callable[[], None] = lambda: None
        instruments.start(self.name)

    async def start(self, restarted: bool = False) -> None:
        if not self._wake:  # searching for on-demand workers would start them
            await super().start(restarted)

    async def meet(self) -> None:
        """Start an on-demand encoder if need be, and wait until a worker has connected."""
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
        """Run a request on a worker, and return its answer. Cancelling this cancels it there."""
        state = RoutedEncoderRequest(request)
        began = time.monotonic()
        status = 500
        try:
            tenants = (other.request.tenant for other in self._unfinished)
            if not admits(request.tenant, tenants, len(self._unfinished), self._max_requests):
                raise self._overloaded()
            self._unfinished.add(state)
            self._assign(state)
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
            self._unfinished.discard(state)
            self._instruments.requests.labels(self.name, status).inc()
        self._instruments.answered(self.name, answer, time.monotonic() - began)
        return answer

    def on_joined(self, worker: EncoderConnection, snapshot: EncoderUpdate) -> None:
        self.reranks = snapshot.status.reranks
        self.kind = frontend_class(snapshot.status.task, snapshot.status.reranks)
        self.max_tokens = snapshot.status.max_input_tokens
        self.version = snapshot.status.version
        self.on_join()
        super().on_joined(worker, snapshot)

    def on_update(self, worker: EncoderConnection, update: EncoderUpdate) -> None:
        if update.request_id and (state := worker.requests.pop(update.request_id, None)):
            state.attempt = None
            if isinstance(update.error, Unavailable) and worker.quarantined is not None:
                self._move(state, counts=False)  # the worker gave it back, to begin a quarantine
            elif update.error:
                self._end(state, update.error)
            elif update.answer and not state.answer.done():
                state.answer.set_result(replace(update.answer, version=update.status.version))

    def _may_run(self, state: RoutedEncoderRequest, worker: EncoderConnection) -> bool:
        return state.version in ("", worker.status.version)

    def _has_old_version(self, state: RoutedEncoderRequest) -> bool:
        return bool(state.version)

    def _assign(self, state: RoutedEncoderRequest) -> None:
        if not (ready := self._workers_for(state)):
            self._park(state)
            return
        worker = min(ready, key=_queue_length)
        attempt_id = secrets.token_hex(8)
        request = state.request
        state.attempt = worker, attempt_id
        if isinstance(request, EmbedRequest):
            self._send(worker, state, Embed(attempt_id, request))
        elif isinstance(request, RerankRequest):
            self._send(worker, state, Rerank(attempt_id, request))
        else:
            self._send(worker, state, Tokenize(attempt_id, request))

    def _count_failover(self, state: RoutedEncoderRequest) -> None:
        self._instruments.failovers.labels(self.name).inc()

    def _withdraw(self, state: RoutedEncoderRequest) -> None:
        if state.attempt:
            worker, attempt_id = state.attempt
            state.attempt = None
            del worker.requests[attempt_id]
            worker.send(Cancel(attempt_id))

    def _end(self, state: RoutedEncoderRequest, error: RequestError | None) -> None:
        self._withdraw(state)
        self._unpark(state)
        if error and not state.answer.done():
            state.answer.set_exception(error)


def _queue_length(worker: EncoderConnection) -> tuple[int, int, float]:
    """Return a sort key by which the least busy worker comes first, with ties broken at random.

    A worker's status covers all routers' requests, but not yet those that were just sent.
    """
    requests = max(worker.status.requests, len(worker.requests))
    return requests, worker.status.waiting_tokens, random.random()
