"""HTTP/1.1 that declines an offer to upgrade, and still reads the request's body.

Java's client offers HTTP/2 with its first request. The parser takes all that follows such a
request's headers for the new protocol, so the request is parsed again without the offer.
"""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Http1(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.parser = _Parser(self)

    def on_headers_complete(self) -> None:
        if not self.has_offer():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.has_offer():
            super().on_message_complete()

    def has_offer(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def start_over(self) -> bytes:
        """Take a new parser, and return the head of the request without its offer."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        headers = (b"%b: %b\r\n" % pair for pair in self.headers if pair[0] != b"upgrade")
        self.parser = _Parser(self)
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(headers))


class _Parser(httptools.HttpRequestParser):
    def __init__(self, protocol: Http1) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
        self._http = protocol

    def feed_data(self, data: Any) -> None:
        while True:
            try:
                return httptools.HttpRequestParser.feed_data(self._http.parser, data)
            except httptools.HttpParserUpgrade as upgrade:
                if not self._http.has_offer():
                    raise
                data = self._http.start_over() + data[upgrade.args[0] :]
