"""A socket that the engine thread can write to without waiting, or waking another thread."""

import asyncio
import socket
import threading
from contextlib import suppress

MAX_BACKLOG_BYTES = 256 * 2**20


class SocketWriter:
    """The sending half of a link. The event loop sends what the socket cannot take at once."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._loop = asyncio.get_running_loop()
        self._writer = writer
        shared = writer.get_extra_info("socket")
        self._socket = socket.fromfd(shared.fileno(), shared.family, shared.type)
        self._socket.setblocking(False)
        self._lock = threading.Lock()
        self._backlog = bytearray()
        self._closed = False

    @property
    def behind(self) -> bool:
        """Whether some bytes have yet to be written to the socket."""
        return bool(self._backlog) and not self._closed

    def send(self, data: bytes) -> None:
        """Send bytes from any thread. A reader that has fallen too far behind is disconnected."""
        with self._lock:
            if self._closed:
                return
            if len(self._backlog) > MAX_BACKLOG_BYTES:
                self._loop.call_soon_threadsafe(self.close)
            elif self._backlog:
                self._backlog += data
            else:
                written = self._write(data)
                if written < len(data):
                    self._backlog += data[written:]
                    self._loop.call_soon_threadsafe(self._watch)

    def close(self) -> None:
        """Close the link, so that its reading half ends too. Call this on the event loop."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._loop.remove_writer(self._socket.fileno())
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
        self._writer.close()

    def _write(self, data: bytes | bytearray) -> int:
        """Write without blocking, and return how many bytes need not be tried again."""
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:  # The reading half sees the error too, and closes the link.
            return len(data)

    def _watch(self) -> None:
        """Have the event loop flush the backlog whenever the socket can take more."""
        if not self._closed:
            self._loop.add_writer(self._socket.fileno(), self._flush)

    def _flush(self) -> None:
        with self._lock:
            del self._backlog[: self._write(self._backlog)]
            if not self._backlog:
                self._loop.remove_writer(self._socket.fileno())


class TlsWriter(SocketWriter):
    """The sending half of an encrypted link.

    Only the event loop may touch the TLS state, so every byte passes through it.
    """

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._loop = asyncio.get_running_loop()
        self._transport = writer.transport
        self._lock = threading.Lock()
        self._backlog = bytearray()
        self._closed = False

    @property
    def behind(self) -> bool:
        if self._closed or self._transport.is_closing():
            return False
        return bool(self._backlog or self._transport.get_write_buffer_size())

    def send(self, data: bytes) -> None:
        with self._lock:
            if not self._closed:
                if not self._backlog:
                    self._loop.call_soon_threadsafe(self._flush)
                self._backlog += data

    def close(self) -> None:
        self._flush()
        self._closed = True
        self._transport.abort()  # Closing would wait for the other side's answer.

    def _flush(self) -> None:
        with self._lock:
            data, self._backlog = self._backlog, bytearray()
        if data and not (self._closed or self._transport.is_closing()):
            if self._transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
                self._transport.abort()
            else:
                self._transport.write(data)


def writer_for(writer: asyncio.StreamWriter) -> SocketWriter:
    """Return the kind of writer that suits the stream, which may be encrypted."""
    return TlsWriter(writer) if writer.get_extra_info("ssl_object") else SocketWriter(writer)
