"""The headers that any response may need, a failure's too: CORS, and the request's id."""

import secrets
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...configs.api import ApiSettings
from .tenants.quotas import HEADERS

_LOCAL_ORIGIN = r"https?://(([\w-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"
_EXPOSED = (
    "request-id",
    "retry-after",
    "x-request-id",
    "x-should-retry",
    "x-unenforced-keywords",
    "x-worker-id",
    *HEADERS,
)
_ID = b"x-request-id"


class Headers:
    def __init__(self, app: ASGIApp, settings: ApiSettings) -> None:
        self._app = app
        self._for_browsers = CORSMiddleware(
            app,
            allow_origins=settings.cors_origins,
            allow_origin_regex=_LOCAL_ORIGIN,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=_EXPOSED,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        app = self._for_browsers if b"origin" in headers else self._app
        await app(scope, receive, _with_id(send, headers.get(_ID), scope.setdefault("state", {})))


def _with_id(send: Send, given: bytes | None, state: dict[str, Any]) -> Send:
    """The client's header wins over its field, and that over the route's own id."""

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            others = [pair for pair in message["headers"] if pair[0] != _ID]
            id = given or (state.get("request_id") or "").encode()
            id = id or dict(message["headers"]).get(_ID) or secrets.token_hex(16).encode()
            message = {**message, "headers": [*others, (_ID, id)]}
        await send(message)

    return sending
