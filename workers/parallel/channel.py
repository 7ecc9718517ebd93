"""The blocking connection between a leader and one follower, with length-prefixed messages."""

import select
import socket
from math import inf
from threading import Lock
from time import monotonic

from ..common.transport import tls
from ..common.transport.link import LENGTH_BYTES
from .tls_socket import TlsSocket

_POLL_MS = 500


class Channel:
    """One end of the connection. Any thread may send, and one thread at a time may read."""

    def __init__(self, connection: socket.socket, *, server: bool) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        context = tls.context(server=server)
        self._stream = TlsSocket(connection, context, server) if context else connection
        self._send_lock = Lock()

    def send(self, framed: bytes) -> None:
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
