"""Extends uvicorn's HTTP/1.1 to bound headers, close idle connections and decline upgrades.

Java's client offers an upgrade to HTTP/2 with its first request. The parser takes all that follows
such a request's headers for the new protocol, so the request is parsed again without the Upgrade
header.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEAD_BYTES = 2**20  # The limit on a request's line and headers, and on a chunked body's trailers.
HEAD_TIMEOUT_S = 60


class Http1(HttpToolsProtocol):
    """One connection's protocol. It builds on uvicorn's `HttpToolsProtocol`, a private class."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.parser = _Parser(self)
        self._head_bytes = 0
        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_deadline(self.transport.close)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self._head_bytes > HEAD_BYTES:
            self.send_400_response(f"The request's headers are over {HEAD_BYTES} bytes.")
        elif not (self._deadline or self._is_answering()):
            # Any byte stops uvicorn's keep-alive timer, even a blank line or the rest of a body
            # that has been answered already.
            self._set_deadline(self.transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lift_deadline()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._set_deadline(self._time_out)

    def on_headers_complete(self) -> None:
        self._lift_deadline()
        if not self.offers_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.offers_upgrade():
            super().on_message_complete()

    def offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def start_over(self) -> bytes:
        """Replace the parser, and return the request's head without its Upgrade header."""
        method = self.parser.get_method()
        version = self.parser.get_http_version().encode()
        headers = (b"%b: %b\r\n" % pair for pair in self.headers if pair[0] != b"upgrade")
        self.parser = _Parser(self)
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(headers))

    def _is_answering(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    def _time_out(self) -> None:
        if self._is_answering():  # an earlier request on this connection is still running
            self._set_deadline(self._time_out)
        else:
            self.send_400_response(f"The request's headers took over {HEAD_TIMEOUT_S} seconds.")

    def _set_deadline(self, action: Callable[[], None]) -> None:
        self._lift_deadline()
        self._deadline = self.loop.call_later(HEAD_TIMEOUT_S, action)

    def _lift_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None


class _Parser(httptools.HttpRequestParser):
    """A parser that feeds a request to a new parser if the request offers an upgrade."""

    def __init__(self, protocol: Http1) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's parser does
        self._http = protocol

    def feed_data(self, data: Any) -> None:
        while True:
            try:
                return httptools.HttpRequestParser.feed_data(self._http.parser, data)
            except httptools.HttpParserUpgrade as upgrade:
                if not self._http.offers_upgrade():
                    raise
                data = self._http.start_over() + data[upgrade.args[0] :]
