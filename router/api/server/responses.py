"""Writing JSON and server-sent events, and noticing that a client has left."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

import orjson
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Send

Result = TypeVar("Result")

EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


def json_response(
    content: object, headers: Mapping[str, str] | None = None, status: int = 200
) -> Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, "application/json")


class EventStream:
    """A response of server-sent events. Until `start`, a failure can still get its own status."""

    def __init__(self, send: Send) -> None:
        self._send = send

    async def start(self, headers: dict[str, str]) -> None:
        raw = [(name.encode(), value.encode()) for name, value in (EVENT_HEADERS | headers).items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    def write(self, events: bytes, last: bool = False) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": events, "more_body": not last})


def event(content: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(content)


def named_event(content: Mapping[str, Any]) -> bytes:
    return b"event: %b\n%b" % (content["type"].encode(), event(content))


async def unless_disconnected(http: HttpRequest, work: Awaitable[Result]) -> Result:
    """Await `work`; if the client leaves first, cancel it and raise `ClientDisconnect`."""
    task = asyncio.ensure_future(work)
    watcher = asyncio.create_task(_disconnect(http))
    try:
        await asyncio.wait((task, watcher), return_when=asyncio.FIRST_COMPLETED)
    finally:
        watcher.cancel()
        interrupted = task.cancel()
        if interrupted:
            await asyncio.wait([task])  # so that it has logged its end before the request does
    if interrupted:
        raise ClientDisconnect
    return task.result()


async def _disconnect(http: HttpRequest) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
