"""The connection between a leader and one follower."""

import pickle
import select
import socket
from math import inf
from threading import Lock
from time import monotonic
from typing import Any

from ..common.transport import tls
from .tls_socket import TlsSocket

_LENGTH_BYTES = 8
_POLL_MS = 500


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_LENGTH_BYTES, "little") + data


class Channel:
    """It carries pickles, so a leader receives only from a peer that has shown its secret."""

    def __init__(self, connection: socket.socket, *, server: bool) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        secure = tls.context(server=server)
        self._stream = TlsSocket(connection, secure, server) if secure else connection
        self._sending = Lock()

    def send(self, framed: bytes) -> None:
        with self._sending:
            self._stream.sendall(framed)

    def await_message(self) -> None:
        """Unlike `receive`, it heeds a change of the socket's timeout while it waits."""
        if isinstance(self._stream, TlsSocket) and self._stream.pending:
            return
        arrivals, since = select.poll(), monotonic()
        arrivals.register(self.socket, select.POLLIN)
        while not arrivals.poll(_POLL_MS):
            if monotonic() - since > (self.socket.gettimeout() or inf):
                raise TimeoutError

    def receive(self) -> Any:
        length = int.from_bytes(self.read_exactly(_LENGTH_BYTES), "little")
        return pickle.loads(self.read_exactly(length))

    def read_exactly(self, count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            if not (got := self._stream.recv_into(rest)):
                raise EOFError
            rest = rest[got:]
        return data
