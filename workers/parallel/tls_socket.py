"""TLS on a blocking socket that one thread reads while another writes, as `SSLSocket` cannot."""

import socket
import ssl
from collections.abc import Callable
from threading import Lock
from typing import TypeVar

Result = TypeVar("Result")

_READ_BYTES = 2**18


class TlsSocket:
    """An encrypted socket on which one thread may read while one other sends.

    A lock guards the TLS state, and is never held while the socket waits.
    """

    def __init__(self, connection: socket.socket, context: ssl.SSLContext, server: bool) -> None:
        self._socket = connection
        self._lock = Lock()
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=server)
        self._until_done(self._shake_hands)

    @property
    def pending(self) -> bool:
        """Whether received bytes are buffered here, where polling the socket would not see them."""
        with self._lock:
            return bool(self._incoming.pending or self._tls.pending())

    def sendall(self, data: bytes | memoryview) -> None:
        with self._lock:
            self._tls.write(data)
            records = self._outgoing.read()
        self._socket.sendall(records)

    def recv_into(self, buffer: memoryview) -> int:
        data = self._until_done(lambda: self._tls.read(min(len(buffer), _READ_BYTES)))
        buffer[: len(data)] = data
        return len(data)

    def _shake_hands(self) -> None:
        try:
            self._tls.do_handshake()
        finally:
            self._socket.sendall(self._outgoing.read())

    def _until_done(self, attempt: Callable[[], Result]) -> Result:
        """Repeat a TLS operation, feeding it records from the socket, until it has enough."""
        while True:
            try:
                with self._lock:
                    return attempt()
            except ssl.SSLWantReadError:
                records = self._socket.recv(_READ_BYTES)
                if not records:
                    raise EOFError from None
                with self._lock:
                    self._incoming.write(records)
