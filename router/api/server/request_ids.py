"""Gives every request an id, a line in the log and, if asked, a trace."""

import logging
import string
import time
from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...log_context import LogContext, outcome_of, request_log, set_log_context

if TYPE_CHECKING:
    from .tracing import Tracer

_ID = b"x-request-id"
_LONGEST = 256  # A client's request id and path are cut to this many characters.
_PRINTABLE = string.punctuation + " "  # besides letters and digits
# These routes are polled every few seconds, so they are logged only when they refuse a caller.
_PROBES = ("/health", "/ready", "/ping", "/metrics", "/workers")
_CLIENT_LEFT = 499  # nginx's status for a client that left before the response began


class RequestIdMiddleware:
    """Sets up each request's `LogContext`, adds X-Request-Id, and records the request's end."""

    def __init__(self, app: ASGIApp, tracer: "Tracer | None") -> None:
        self._app = app
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        status = _CLIENT_LEFT
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        log_context = LogContext(
            f"{scope['method']} {_escaped(path)}", _escaped(headers.get(_ID, b""))
        )
        log_context.phases = [] if self._tracer else None
        set_log_context(log_context)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                id_header = (_ID, log_context.id.encode("latin-1"))
                message = {**message, "headers": [*message["headers"], id_header]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if path not in _PROBES or status in (401, 403):
                self._record(scope, log_context, status)

    def _record(self, scope: Scope, log_context: LogContext, status: int) -> None:
        """Export the request's trace, and log a line unless its generations log their own."""
        tenant = scope.get("state", {}).get("tenant")
        if self._tracer:
            self._tracer.record(scope, log_context, status)
        if not log_context.generations and request_log.isEnabledFor(logging.INFO):
            log_context.log(
                model=log_context.model,
                tenant=(tenant and tenant.id) or None,
                status=status,
                outcome=outcome_of(status),
                prompt_tokens=log_context.prompt_tokens,
                total_s=round(time.monotonic() - log_context.began, 4),
            )


def _escaped(text: str | bytes) -> str:
    """Return the start of a client's text, with all but printable ASCII percent-encoded."""
    return quote(text[:_LONGEST], safe=_PRINTABLE)[:_LONGEST].strip()
