"""Which other web pages may call the server, and which headers they may read."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ....configs.api import ApiSettings
from ..tenants.quotas import HEADERS

_LOCAL_ORIGIN = r"https?://(([\w-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"
_EXPOSED = (
    "request-id",
    "retry-after",
    "x-model-fingerprint",
    "x-request-id",
    "x-should-retry",
    "x-unenforced-keywords",
    "x-worker-id",
    *HEADERS,
)


def cors_middleware(app: ASGIApp, settings: ApiSettings) -> CORSMiddleware:
    return CORSMiddleware(
        app,
        allow_origins=settings.cors_origins,
        allow_origin_regex=_LOCAL_ORIGIN,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=_EXPOSED,
    )
