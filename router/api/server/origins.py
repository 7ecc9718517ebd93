"""Checks where a request comes from: its web page, its Host header and its machine.

A browser sends a page's simple POST without a preflight, and a page whose name resolves to
127.0.0.1 counts as same-origin. So CORS headers alone do not protect a server without keys.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ....configs.access import is_loopback
from ....configs.api import ApiSettings
from ...frontend.options.validation import shown
from ..errors import Forbidden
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
_HOST = re.compile(r"(?:\[([\da-f:.]+)\]|([\w.-]+))(?::\d*)?", re.ASCII)
_ANY_ADDRESS = ("0.0.0.0", "::")  # a client that connects to one reaches its own machine
_FORWARDING_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


@dataclass(frozen=True, slots=True)
class Ingress:
    """How requests reach the application."""

    host: str | None = None  # the address that the router or Serve's proxy listens on
    hides_clients: bool = False  # a proxy replaces the client's address and adds no header

    @property
    def is_loopback(self) -> bool:
        return bool(self.host and is_loopback(self.host))

    def is_from_this_machine(self, http: HTTPConnection) -> bool:
        """Return whether the client connected directly from this machine.

        A forwarded request never counts: its proxy may be local while its client is not.
        """
        return (
            not self.hides_clients
            and http.client is not None
            and is_loopback(http.client.host)
            and _is_local(_host_name(http.headers.get("host", "localhost")))
            and not any(name in http.headers for name in _FORWARDING_HEADERS)
        )


class OriginGuard:
    """Middleware that refuses foreign origins and host names, and adds CORS headers otherwise."""

    def __init__(
        self,
        app: ASGIApp,
        settings: ApiSettings,
        checks_host: bool,
        refuse: Callable[[HttpRequest, Forbidden], Response],
    ) -> None:
        self._app = app
        self._cors = _cors_middleware(app, settings)
        self._allowed_hosts = settings.access.allowed_hosts
        self._checks_host = checks_host and "*" not in self._allowed_hosts
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        app: ASGIApp = self._cors if "origin" in headers else self._app
        if problem := self._host_problem(headers) or self._origin_problem(headers):
            app = self._refuse(HttpRequest(scope), Forbidden(problem))
        await app(scope, receive, send)

    def _host_problem(self, headers: Headers) -> str | None:
        if not self._checks_host:
            return None
        for host in headers.getlist("host"):
            name = _host_name(host)
            if not (_is_local(name) or name in self._allowed_hosts):
                return (
                    f"The Host header is {shown(host)}, but a server without API keys on loopback "
                    "answers only to localhost and to the names in api.access.allowed_hosts."
                )
        return None

    def _origin_problem(self, headers: Headers) -> str | None:
        for origin in headers.getlist("origin"):
            if not (self._cors.is_allowed_origin(origin) or _is_own_page(origin, headers)):
                return (
                    f"The Origin header is {shown(origin)}, but only local pages, the server's own "
                    "and those in api.cors_origins may call this server."
                )
        return None


def _cors_middleware(app: ASGIApp, settings: ApiSettings) -> CORSMiddleware:
    """Wrap `app` so that local pages and those in `cors_origins` get CORS headers."""
    return CORSMiddleware(
        app,
        allow_origins=settings.cors_origins,
        allow_origin_regex=_LOCAL_ORIGIN,
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),
        expose_headers=_EXPOSED,
    )


def _is_own_page(origin: str, headers: Headers) -> bool:
    """Return whether the request comes from one of this server's own pages.

    Behind a proxy that rewrites Host, only the browser knows. It says so in Sec-Fetch-Site, which
    no page can set.
    """
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    host = headers.get("host", "").lower()
    return origin.lower() in (f"http://{host}", f"https://{host}")


def _host_name(header: str) -> str:
    """Return the name or address in a Host header without its port, or "" if it is malformed."""
    match = _HOST.fullmatch(header.lower())
    return (match[1] or match[2]) if match else ""


def _is_local(name: str) -> bool:
    return name in _ANY_ADDRESS or is_loopback(name)
