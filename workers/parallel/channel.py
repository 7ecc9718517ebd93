"""The connection between a leader and one follower."""

import pickle
import socket
from threading import Lock
from typing import Any

_LENGTH_BYTES = 8


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_LENGTH_BYTES, "little") + data


class Channel:
    """It carries pickles, so a leader makes one only for a peer that has shown its secret."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._sending = Lock()

    def send(self, framed: bytes) -> None:
        with self._sending:
            self.socket.sendall(framed)

    def receive(self) -> Any:
        length = int.from_bytes(read_exactly(self.socket, _LENGTH_BYTES), "little")
        return pickle.loads(read_exactly(self.socket, length))


def read_exactly(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        if not (got := connection.recv_into(rest)):
            raise EOFError
        rest = rest[got:]
    return data
