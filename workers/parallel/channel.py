"""The blocking connection between two ranks, with length-prefixed messages."""

import select
import socket
from collections.abc import Container
from contextlib import suppress
from math import inf
from threading import Lock
from time import monotonic

from ..common.transport import tls
from ..common.transport.link import LENGTH_BYTES
from .tls_socket import TlsSocket

SECRET_BYTES = 32
_POLL_MS = 500
_HANDSHAKE_TIMEOUT_S = 10


class Channel:
    """One end of the connection. Any thread may send, and one thread at a time may read."""

    def __init__(self, connection: socket.socket, *, server: bool) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        context = tls.context(server=server)
        self._stream = TlsSocket(connection, context, server) if context else connection
        self._send_lock = Lock()

    def send(self, framed: bytes | memoryview) -> None:
        with self._send_lock:
            self._stream.sendall(framed)

    def await_message(self) -> None:
        """Wait for data. Unlike `read_frame`, this heeds a timeout that changes meanwhile."""
        if isinstance(self._stream, TlsSocket) and self._stream.pending:
            return
        started_s = monotonic()
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        while not poller.poll(_POLL_MS):
            if monotonic() - started_s > (self.socket.gettimeout() or inf):
                raise TimeoutError

    def read_frame(self) -> bytearray:
        """Return the next message, still packed. A closed channel raises EOFError or OSError."""
        length = int.from_bytes(self.read_exactly(LENGTH_BYTES))
        return self.read_exactly(length)

    def read_exactly(self, count: int) -> bytearray:
        data = bytearray(count)
        unfilled = memoryview(data)
        while unfilled:
            received = self._stream.recv_into(unfilled)
            if not received:
                raise EOFError
            unfilled = unfilled[received:]
        return data


def listen(host: str) -> socket.socket:
    """Return a listener on a free port of this address alone."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family)


def accept(listener: socket.socket, secrets: Container[bytes]) -> tuple[Channel, bytes] | None:
    """Accept one connection, and keep it only if it opens with one of the secrets."""
    connection, _ = listener.accept()
    connection.settimeout(_HANDSHAKE_TIMEOUT_S)
    with suppress(EOFError, OSError):
        channel = Channel(connection, server=True)
        secret = bytes(channel.read_exactly(SECRET_BYTES))
        if secret in secrets:
            return channel, secret
    connection.close()
    return None
