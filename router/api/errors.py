"""Turns exceptions into responses. The request's protocol chooses the format of the body."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ...workers.common.protocol.errors import RequestError
from ..frontend.options.validation import shown
from .server.responses import json_response

UNEXPECTED = RequestError("The server failed unexpectedly; its log has the cause.")

ErrorBody = Callable[[RequestError], dict[str, Any]]

_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    # The SDKs would retry twice more, and wait out each timeout. The connection is closed because
    # the request's body may never end.
    408: {"x-should-retry": "false", "connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class Unauthenticated(RequestError):
    """The request has no API key, or an unknown one."""

    status = 401


class Forbidden(RequestError):
    """The request's key, origin or address does not allow this route."""

    status = 403


class TooLarge(RequestError):
    """The request's body is over one of the server's limits."""

    status = 413


def handle_errors(
    app: FastAPI, body_for: Callable[[HttpRequest], ErrorBody], refused: Callable[[int], None]
) -> None:
    """Install the exception handlers.

    `body_for` picks a request's error format. `refused` is given the status of each 4xx that was
    raised before dispatch; the dispatcher counts the later ones itself.
    """

    @app.exception_handler(RequestError)
    async def refuse(http: HttpRequest, error: RequestError) -> Response:
        if error.status < 500 and not getattr(http.state, "dispatched", False):
            refused(error.status)
        headers = {"x-should-retry": "false"} if error.harmful else _HEADERS.get(error.status)
        return json_response(body_for(http)(error), headers, error.status)

    @app.exception_handler(HTTPException)
    async def no_route(http: HttpRequest, cause: HTTPException) -> Response:
        error = RequestError(f"{cause.detail}: {http.method} {shown(http.scope['path'])}.")
        error.status = cause.status_code
        return json_response(body_for(http)(error), cause.headers, error.status)

    @app.exception_handler(ClientDisconnect)
    async def client_left(http: HttpRequest, cause: ClientDisconnect) -> Response:
        return Response(status_code=499)

    @app.exception_handler(Exception)
    async def fail(http: HttpRequest, cause: Exception) -> Response:
        return json_response(body_for(http)(UNEXPECTED), status=500)
