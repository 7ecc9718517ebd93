"""Which web pages may call the server, and which headers they may read."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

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


class Cors:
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
        await app(scope, receive, send)
