"""Writing JSON, and noticing that a client has left."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import TypeVar

import orjson
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

Result = TypeVar("Result")


def json_response(
    content: object, headers: Mapping[str, str] | None = None, status: int = 200
) -> Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, "application/json")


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
        raise ClientDisconnect
    return task.result()


async def _disconnect(http: HttpRequest) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
