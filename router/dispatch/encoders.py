"""A router's way to the workers of one encoder. They keep no state, so any may take a request."""

import asyncio
import contextvars
import time
from dataclasses import asdict
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from ray.exceptions import RayActorError, TaskCancelledError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ...configs.encoder import EncoderSettings
from ...configs.settings import FailoverSettings
from ...workers.protocol.encoding import Encoded, EncoderRequest, EncoderStatus
from ...workers.protocol.errors import Overloaded, RequestError, Unavailable
from ..cluster import ask_all
from .dispatcher import MAX_SUSPICION
from .fleet import SEARCH_S

_CLIENT_LEFT = 499
_STATUS_TIMEOUT_S = 5.0
_SECONDS = [2.0**power for power in range(-9, 8)]
_SHARES = [tenths / 10 for tenths in range(1, 11)]


class EncoderInstruments:
    """One router's series, for all its encoders."""

    def __init__(self, registry: CollectorRegistry) -> None:
        options: dict[str, Any] = {"namespace": "prefixserve_encoder", "registry": registry}
        self.requests = Counter(
            "requests", "Embedding and rerank requests, by status.", ["model", "status"], **options
        )
        options["labelnames"] = ["model"]
        self.tokens = Counter("tokens", "Tokens of the requests that were answered.", **options)
        self.failovers = Counter("failovers", "Requests sent again for a lost worker.", **options)
        self.latency = Histogram(
            "request_duration_seconds", "From dispatch to the answer.", buckets=_SECONDS, **options
        )
        self.pass_duration = Histogram(
            "batch_duration_seconds", "Of one forward pass.", buckets=_SECONDS, **options
        )
        self.fill = Histogram(
            "batch_fill_ratio", "A pass's tokens over its capacity.", buckets=_SHARES, **options
        )

    def start(self, model: str) -> None:
        for status in (200, 400, 429, _CLIENT_LEFT, 500, 503):
            self.requests.labels(model, status)
        for series in (self.tokens, self.failovers, self.latency, self.pass_duration, self.fill):
            series.labels(model)

    def answered(self, model: str, answer: Encoded, duration_s: float) -> None:
        self.tokens.labels(model).inc(answer.tokens)
        self.latency.labels(model).observe(duration_s)
        for each in answer.passes:
            self.fill.labels(model).observe(each.fill)
            self.pass_duration.labels(model).observe(each.duration_s)


class EncoderClient:
    """Knows whether its model reranks once it has started."""

    reranks: bool

    def __init__(
        self,
        settings: EncoderSettings,
        failover: FailoverSettings,
        handle: DeploymentHandle,
        instruments: EncoderInstruments,
    ) -> None:
        self.name = settings.name
        self._failover = failover
        self._handle = handle
        self._instruments = instruments
        self._max_requests = settings.workers * settings.max_waiting_requests
        self._requests = 0
        instruments.start(self.name)

    async def start(self) -> None:
        """Return once a worker is ready."""
        while not (statuses := await self._statuses()):
            await asyncio.sleep(SEARCH_S)
        self.reranks = statuses[0].reranks

    async def workers(self) -> list[dict[str, Any]]:
        """Those that answer, as entries of /workers."""
        statuses = await ask_all(self._handle, "status")
        return [{"model": self.name, "state": "ready"} | asdict(status) for status in statuses]

    async def encode(self, request: EncoderRequest) -> Encoded:
        began, status = time.monotonic(), 500
        self._requests += 1
        try:
            if self._requests > self._max_requests:
                raise Overloaded(f"The queue for {self.name!r} is full; try again soon.")
            # Serve cancels calls by an id in the context, which a retry must not share.
            answer = await asyncio.create_task(
                self._deliver(request), context=contextvars.Context()
            )
            status = 200
        except RequestError as error:
            status = error.status
            raise
        except asyncio.CancelledError:
            status = _CLIENT_LEFT
            raise
        finally:
            self._requests -= 1
            self._instruments.requests.labels(self.name, status).inc()
        self._instruments.answered(self.name, answer, time.monotonic() - began)
        return answer

    async def _deliver(self, request: EncoderRequest) -> Encoded:
        # A worker answers all at once or not at all, so every loss may be this request's doing.
        attempts = min(self._failover.max_moves + 1, MAX_SUSPICION)
        for attempt in range(attempts):
            if attempt:
                self._instruments.failovers.labels(self.name).inc()
                await asyncio.sleep(SEARCH_S)  # for Serve to strike the lost worker off
            try:
                answer = await self._call(request)
            except (RayActorError, RayServeException, TaskCancelledError):
                continue
            if isinstance(answer, RequestError):
                raise answer
            return answer
        raise Unavailable(f"The request was given up after the loss of {attempts} workers.")

    async def _call(self, request: EncoderRequest) -> Encoded | RequestError:
        """Serve holds a call until a worker can take it, which might be never."""
        wait_s = self._failover.worker_wait_s
        response = self._handle.encode.remote(request)
        call = asyncio.ensure_future(response)
        try:
            while not (await asyncio.wait([call], timeout=max(wait_s, SEARCH_S)))[0]:
                if not await self._statuses() and not call.done():
                    raise Unavailable(
                        f"No worker for {self.name!r} was ready within {wait_s:g} seconds."
                    )
            return call.result()
        finally:
            if call.cancel():
                # Serve turns this cancellation into an error, which asyncio logs if it is unread.
                call.add_done_callback(lambda _: call.cancelled() or call.exception())
                response.cancel()

    async def _statuses(self) -> list[EncoderStatus]:
        return await ask_all(self._handle, "status", _STATUS_TIMEOUT_S)
