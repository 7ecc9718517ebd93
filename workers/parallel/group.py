"""A worker's ranks as one group, which lives and dies whole. Activations do not travel here.

A follower beats while it lives. Its leader ends the group when one falls silent or hangs up, and a
follower ends itself when its leader hangs up. So nothing else needs a timeout.
"""

import logging
import os
import secrets
import select
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from threading import RLock, Thread
from time import monotonic
from typing import Any, TypeVar

from .channel import Channel, frame
from .launching import JoinInfo, RankLauncher, RankProcess
from .placement import GPUS, RankLocation, RankPlacement, cores_by_socket

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BEAT_S = 0.25
_START_TIMEOUT_S = 600  # of silence: a rank beats while it loads
_GREETING_TIMEOUT_S = 10
_SECRET_BYTES = 32


class RankLost(RuntimeError):
    """A rank has died, hung or failed, and so has its worker."""


@dataclass(frozen=True)
class _Reply:
    value: object = None
    error: str | None = None


class RankGroup(ABC):
    """Every rank makes the same calls, in the same order."""

    index: int
    size: int
    host: str  # this rank's address
    seat: RankPlacement
    on_lost: Callable[[], None] | None = None  # frees a thread that waits for another rank

    @abstractmethod
    def from_leader(self, value: T) -> T:
        """Rank 0's value."""

    @abstractmethod
    def to_leader(self, value: T) -> list[T]:
        """For rank 0, every rank's value."""

    def from_all(self, value: T) -> list[T]:
        return self.from_leader(self.to_leader(value))

    def _take_seat(self, machine: str) -> None:
        self.seat = RankPlacement.of(
            self.index, self.from_all(RankLocation(machine)), cores_by_socket()
        )
        if self.seat.gpus:
            os.environ[GPUS] = self.seat.gpus


class Leader(RankGroup):
    def __init__(self, size: int, launcher: RankLauncher | None = None) -> None:
        launcher = launcher or RankLauncher()
        self.index, self.size, self.host, self._launcher = 0, size, launcher.host, launcher
        self._processes: list[RankProcess] = []
        self._channels: dict[int, Channel] = {}
        self._replies = {index: SimpleQueue[_Reply]() for index in range(1, size)}
        self._ending = RLock()
        self._ended: str | None = None  # why
        self._serving = False
        try:
            if size > 1:
                self._start_followers()
            self._take_seat(launcher.machine)
        except BaseException:
            self.close()
            raise

    def start_serving(self) -> None:
        self._serving = True
        for channel in self._channels.values():
            channel.socket.settimeout(self._launcher.hang_timeout_s)

    def from_leader(self, value: T) -> T:
        if self._channels:
            self._send([frame(value)] * (self.size - 1))
        return value

    def to_each(self, values: Sequence[object]) -> None:
        """One for each follower."""
        self._send(map(frame, values))

    def to_leader(self, value: T) -> list[T]:
        self.check()
        values: list[Any] = [replies.get().value for replies in self._replies.values()]
        self.check()
        return [value, *values]

    def check(self) -> None:
        """Call this before trusting what was computed together."""
        if self._ended:
            raise RankLost(self._ended)

    def close(self, why: str = "The worker has stopped.") -> None:
        with self._ending:
            if self._ended:
                return
            self._ended = why
            for process in self._processes:
                process.kill()
            for channel in self._channels.values():
                with suppress(OSError):
                    channel.socket.shutdown(socket.SHUT_RDWR)
            for replies in self._replies.values():
                replies.put(_Reply())
            if self.on_lost:
                self.on_lost()

    def _send(self, frames: Iterable[bytes]) -> None:
        for index, framed in enumerate(frames, 1):
            try:
                self._channels[index].send(framed)
            except OSError:
                self._lose(index, "takes no more messages")
        self.check()

    def _start_followers(self) -> None:
        indices = {secrets.token_bytes(_SECRET_BYTES): index for index in self._replies}
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        with socket.create_server((self.host, 0), family=family) as listener:
            for secret, index in indices.items():
                ticket = JoinInfo(listener.getsockname()[:2], secret, index, self.size)
                self._processes.append(self._launcher.start(ticket))
            listener.settimeout(_BEAT_S)
            deadline = monotonic() + _START_TIMEOUT_S
            while indices:
                for index in indices.values():
                    if not self._processes[index - 1].alive() or monotonic() > deadline:
                        raise RankLost(f"Rank {index} of {self.size} did not start.")
                with suppress(TimeoutError):
                    self._admit(listener.accept()[0], indices)

    def _admit(self, connection: socket.socket, indices: dict[bytes, int]) -> None:
        connection.settimeout(_GREETING_TIMEOUT_S)
        try:
            channel = Channel(connection, server=True)
            index = indices.pop(bytes(channel.read_exactly(_SECRET_BYTES)))
        except (KeyError, EOFError, OSError):
            connection.close()
            return
        connection.settimeout(_START_TIMEOUT_S)
        self._channels[index] = channel
        Thread(target=self._listen, args=(index,), name=f"rank-{index}", daemon=True).start()

    def _listen(self, index: int) -> None:
        channel = self._channels[index]
        with channel.socket:
            try:
                while True:
                    channel.await_message()
                    if (reply := channel.receive()) and reply.error:
                        return self._lose(index, f"has failed: {reply.error}")
                    if reply:  # or else a beat
                        self._replies[index].put(reply)
            except TimeoutError:
                self._lose(index, f"has been silent for {channel.socket.gettimeout():g} s")
            except (EOFError, OSError):
                self._lose(index, "has died")

    def _lose(self, index: int, how: str) -> None:
        with self._ending:
            if not self._ended:
                self.close(f"Rank {index} of {self.size} {how}.")
                if self._serving:
                    logger.error(self._ended)
                    self._launcher.lost()


class Follower(RankGroup):
    def __init__(self, ticket: JoinInfo, machine: str) -> None:
        connection = socket.create_connection(ticket.address)
        self.index, self.size, self.host = ticket.index, ticket.size, connection.getsockname()[0]
        self._channel = Channel(connection, server=False)
        self._channel.send(ticket.secret)
        Thread(target=self._beat, name="beat", daemon=True).start()
        self._take_seat(machine)

    def from_leader(self, value: T) -> T:
        return self.receive()

    def to_leader(self, value: T) -> list[T]:
        self._channel.send(frame(_Reply(value)))
        return []

    def receive(self) -> Any:
        try:
            return self._channel.receive()
        except (EOFError, ConnectionError):
            os._exit(0)

    def fail(self, error: Exception) -> None:
        self._channel.send(frame(_Reply(error=str(error).rstrip(".") or repr(error))))

    def _beat(self) -> None:
        """It exits from here, since the main thread may be waiting for the leader in a kernel."""
        hang_ups = select.poll()
        hang_ups.register(self._channel.socket, select.POLLRDHUP)
        with suppress(OSError):
            while not hang_ups.poll(1000 * _BEAT_S):
                self._channel.send(frame(None))
        os._exit(0)
