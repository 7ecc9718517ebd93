"""Gives a response its tenant's rate-limit headers, and closes its ticket however it ends."""

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .quotas import RequestUsage

_CLIENT_LEFT = 499


def usage_of(scope: Scope) -> RequestUsage | None:
    """A POST with a valid key has one."""
    return scope.get("state", {}).get("ticket")


class Metering:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT
        scope.setdefault("state", {})

        async def sending(message: Message) -> None:
            nonlocal status
            if not message.get("more_body") and (ticket := usage_of(scope)):
                starts = message["type"] == "http.response.start"
                status = message["status"] if starts else status
                if not starts or status >= 400:  # before the client can send its next request
                    ticket.close(status)
                if starts:
                    MutableHeaders(scope=message).update(ticket.headers())
            await send(message)

        try:
            await self._app(scope, receive, sending)
        finally:
            if ticket := usage_of(scope):
                ticket.close(_CLIENT_LEFT)
