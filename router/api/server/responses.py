"""Writes JSON responses and server-sent events, and notices when a client disconnects."""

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
    """Return `content` as a JSON response. It may hold NumPy arrays."""
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, "application/json")


def json_fragment(content: object) -> orjson.Fragment:
    """Return `content` as JSON text, which orjson later copies into a reply unchanged.

    orjson holds the GIL, so writing millions of values in one call would stall the event loop even
    from another thread. Text is also far smaller than the objects it replaces.
    """
    # orjson's own buffer is at least 1 KiB, however short the text, so the text is copied out.
    text = bytes(memoryview(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)))
    return orjson.Fragment(text)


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
    """Encode `content` as one server-sent event."""
    return b"data: %b\n\n" % orjson.dumps(content)


def named_event(content: Mapping[str, Any]) -> bytes:
    """Encode `content` as a server-sent event that is named after its `type`."""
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
            await asyncio.wait([task])  # Let the task log its end before the request does.
    if interrupted:
        raise ClientDisconnect
    return task.result()


async def _disconnect(http: HttpRequest) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
