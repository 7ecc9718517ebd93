"""Adds the rate-limit headers to a response, and closes the request's usage however it ends."""

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .quotas import RequestUsage

_CLIENT_LEFT = 499  # nginx's status for a client that disconnected


def usage_of(scope: Scope) -> RequestUsage | None:
    """Return the request's usage record. Only a POST with a valid key has one."""
    return scope.get("state", {}).get("usage")


class Metering:
    """Middleware that reports each response's status to its `RequestUsage`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _CLIENT_LEFT
        scope.setdefault("state", {})

        async def send_metered(message: Message) -> None:
            nonlocal status
            if not message.get("more_body") and (usage := usage_of(scope)):
                is_start = message["type"] == "http.response.start"
                if is_start:
                    status = message["status"]
                # Close before the last bytes go, or the client's next request could find this one
                # still counted as running.
                if not is_start or status >= 400:
                    usage.close(status)
                if is_start:
                    MutableHeaders(scope=message).update(usage.headers())
            await send(message)

        try:
            await self._app(scope, receive, send_metered)
        finally:
            if usage := usage_of(scope):
                usage.close(_CLIENT_LEFT)
