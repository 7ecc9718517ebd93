"""Sending a job's answers, whole or as server-sent events."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, Protocol

import orjson
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...workers.protocol.errors import RequestError
from ...workers.protocol.outputs import Delta, Output, Prefill
from ...workers.protocol.requests import Request
from .answers import Answers, Numbered
from .errors import UNEXPECTED, error_body
from .job import Job
from .schemas import StreamOptions
from .transport import json_response, unless_disconnected

logger = logging.getLogger(__name__)

_NO_OPTIONS = StreamOptions.model_construct()
_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class ChoiceWriter(Protocol):
    def write(self, delta: Delta) -> dict[str, Any] | None:
        """The route's own fields of a choice; None if there is nothing to say yet."""


class Wording(Protocol):
    """How one route words its answers. A whole answer is written as a single delta."""

    requests: list[Request]

    def envelope(self) -> dict[str, Any]: ...

    def opening(self) -> dict[str, Any]:
        """More fields for a whole response, or a stream's first chunk."""

    def writer(self, prompt: int, prefill: Prefill | None) -> ChoiceWriter: ...


class Reply(Response):
    """Nothing is sent before the first output, so any earlier failure gets its true status."""

    def __init__(self, http: HttpRequest, job: Job[Any], wording: Wording) -> None:
        super().__init__()
        self._http, self._job, self._wording = http, job, wording
        self._answers = Answers(job.model.generator, wording.requests, job.deadline)
        self._options: StreamOptions = job.body.stream_options or _NO_OPTIONS
        self._envelope = {"id": job.id, "created": int(time.time()), "model": job.model.name}
        self._envelope |= wording.envelope()
        self._opening = wording.opening()
        self._n = wording.requests[0].n
        self._writers: dict[int, ChoiceWriter] = {}
        self._prefills: dict[int, Prefill] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._http.state.dispatched = True
        with suppress(ClientDisconnect):
            await unless_disconnected(self._http, self._run(scope, receive, send))

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._answers.outputs()) as outputs:
            if self._job.body.stream:
                await self._stream(outputs, send)
            else:
                response = await self._gather(outputs)
                await response(scope, receive, send)

    async def _gather(self, outputs: AsyncIterator[Numbered]) -> Response:
        merged = [Output(request.id) for request in self._wording.requests]
        async for at, output in outputs:
            self._answers.count(output)
            merged[at].extend(output)
        if self._wording.requests[0].logprobs is None:
            return self._whole(merged)
        return await asyncio.to_thread(self._whole, merged)

    def _whole(self, merged: list[Output]) -> Response:
        choices = [choice for item in enumerate(merged) for choice in self._choices(*item)]
        choices.sort(key=lambda choice: choice["index"])
        content = {"choices": choices, "usage": self._answers.usage()}
        return json_response(self._envelope | content | self._opening, self._identifiers())

    async def _stream(self, outputs: AsyncIterator[Numbered], send: Send) -> None:
        events = self._events(*await anext(outputs))
        headers = [
            (k.encode(), v.encode()) for k, v in (_EVENT_HEADERS | self._identifiers()).items()
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": events, "more_body": True})
        try:
            async for at, output in outputs:
                if events := self._events(at, output):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            ending = self._usage_event()
        except RequestError as error:
            ending = _event(error_body(error))
        except Exception:
            logger.exception("The stream of %s failed", self._job.id)
            ending = _event(error_body(UNEXPECTED))
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})

    def _events(self, at: int, output: Output) -> bytes:
        self._answers.count(output)
        events = b""
        for choice in self._choices(at, output):
            chunk = {**self._envelope, "choices": [choice], **self._opening}
            self._opening = {}
            if self._options.continuous_usage_stats:
                chunk["usage"] = self._answers.usage()
            events += _event(chunk)
        return events

    def _usage_event(self) -> bytes:
        if not self._options.include_usage:
            return b""
        return _event(self._envelope | {"choices": [], "usage": self._answers.usage()})

    def _choices(self, at: int, output: Output) -> list[dict[str, Any]]:
        if output.prefill is not None:
            self._prefills[at] = output.prefill
        choices = []
        for delta in output.deltas:
            index = at * self._n + delta.index
            if index not in self._writers:
                self._writers[index] = self._wording.writer(at, self._prefills.get(at))
            if choice := self._writers[index].write(delta):
                choice["index"] = index
                if self._job.body.return_token_ids:
                    choice["token_ids"] = delta.token_ids
                if delta.score is not None:
                    choice["score"] = delta.score
                choices.append(choice)
        return choices

    def _identifiers(self) -> dict[str, str]:
        return {"x-worker-id": self._answers.worker_id, "x-request-id": self._job.id}


def _event(content: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)
