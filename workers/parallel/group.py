"""The ranks of one worker as a group, which lives and dies as a whole.

The group carries commands and small collectives. Activations travel through an exchange, and
through the links between stages.

A follower sends heartbeats while it lives. The leader ends the group when a follower falls silent
or hangs up, and a follower exits when its leader hangs up. Nothing else therefore needs a timeout.
"""

import logging
import os
import secrets
import select
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import repeat
from queue import SimpleQueue
from threading import RLock, Thread
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from msgspec import DecodeError, Raw, Struct

from ..common.transport.codec import unpack
from ..common.transport.link import SAME_VERSION, frame
from .channel import SECRET_BYTES, Channel, accept, listen
from .launching import JoinInfo, RankLauncher, RankProcess
from .placement import GPUS, RankLocation, RankPlacement, cores_by_socket

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

T = TypeVar("T")

_HEARTBEAT_S = 0.25
_START_TIMEOUT_S = 600  # This limits silence, not loading, during which a rank sends heartbeats.
_ABANDON_TIMEOUT_S = 5


class RankLost(RuntimeError):
    """A rank has died, hung or failed, and so has its worker."""


class _Heartbeat(Struct, tag=True):
    """Tells the leader that a follower's process is still running."""


class _Failure(Struct, tag=True):
    """Tells the leader which exception has ended a follower."""

    reason: str


class _Value(Struct, Generic[T], tag=True):
    """One rank's part in a collective."""

    value: T


class _Report(Struct, Generic[T], tag=True):
    """A value that one follower sends outside any collective, such as a pipeline's result."""

    value: T


# Only the thread that waits for a value knows its type.
_FromFollower = _Heartbeat | _Failure | _Value[Raw] | _Report[Raw]


def _unpack_value(data: bytearray, kind: Any) -> Any:
    return unpack(data, _Value[kind]).value


class Links(Protocol):
    """A rank's connections to the neighbouring pipeline stages, which end with its group."""

    def send(self, activations: "Tensor") -> None: ...

    def receive(self, out: "Tensor") -> None: ...

    def close(self) -> None: ...


class RankGroup(ABC):
    """One rank's view of its group. Every rank calls the same collectives, in the same order.

    A collective's `kind` is the type of its value, against which the receiver checks the message.
    """

    index: int
    size: int
    host: str  # this rank's IP address
    machines: list[str]  # of every rank
    placement: RankPlacement
    on_lost: Callable[[], None] | None = None  # frees a thread that waits for another rank
    links: Links | None = None  # if the ranks form a pipeline

    @abstractmethod
    def broadcast(self, value: T, kind: Any) -> T:
        """Return rank 0's value, on every rank."""

    @abstractmethod
    def gather(self, value: T, kind: Any) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """End the group because of this rank's error. Any thread may call this."""

    def all_gather(self, value: T, kind: Any) -> list[T]:
        """Return every rank's value, on every rank."""
        return self.broadcast(self.gather(value, kind), list[kind])

    def _choose_placement(self, machine: str) -> None:
        locations = self.all_gather(RankLocation(machine), RankLocation)
        self.machines = [location.machine for location in locations]
        self.placement = RankPlacement.of(self.index, locations, cores_by_socket())
        if self.placement.gpus:
            os.environ[GPUS] = self.placement.gpus


class Leader(RankGroup):
    """Rank 0, which starts the followers, sends them commands and watches their health."""

    def __init__(self, size: int, launcher: RankLauncher | None = None) -> None:
        launcher = launcher or RankLauncher()
        self.index = 0
        self.size = size
        self.host = launcher.host
        self._launcher = launcher
        self._processes: list[RankProcess] = []
        self._channels: dict[int, Channel] = {}
        self._replies = {index: SimpleQueue[bytearray]() for index in range(1, size)}
        self._reports = SimpleQueue[bytearray]()
        self._end_lock = RLock()
        self._end_reason: str | None = None  # the reason, once the group has ended
        self._serving = False
        try:
            if size > 1:
                self._start_followers()
            self._choose_placement(launcher.machine)
        except BaseException:
            self.close()
            raise

    def start_serving(self) -> None:
        """Switch from the long timeout of start-up to the launcher's hang timeout."""
        self._serving = True
        for channel in self._channels.values():
            channel.socket.settimeout(self._launcher.hang_timeout_s)

    def send(self, message: Struct, ranks: range | None = None) -> None:
        """Send one message to every follower, or to those among `ranks`."""
        followers = [index for index in self._channels if ranks is None or index in ranks]
        if followers:
            self._send_frames(zip(followers, repeat(frame(message))))

    def send_each(self, messages: Iterable[Struct]) -> None:
        """Send each follower a message of its own, in the order of their ranks."""
        self._send_frames(enumerate(map(frame, messages), 1))

    def broadcast(self, value: T, kind: Any) -> T:
        self.send(_Value(value))
        return value

    def gather(self, value: T, kind: Any) -> list[T]:
        self.check()
        packed = [replies.get() for replies in self._replies.values()]
        self.check()
        return [value] + [_unpack_value(data, kind) for data in packed]

    def next_report(self, kind: Any) -> Any:
        """Wait for the oldest value that a follower has reported, and return it."""
        self.check()
        data = self._reports.get()
        self.check()
        return unpack(data, _Report[kind]).value

    def fail(self, error: Exception) -> None:
        self._lose(0, f"has failed: {error}")

    def check(self) -> None:
        """Raise `RankLost` if the group has ended. Call this before trusting a joint result."""
        if self._end_reason:
            raise RankLost(self._end_reason)

    def close(self, reason: str = "The worker has stopped.") -> None:
        """Kill the followers, and wake every thread that waits for one. Safe to call twice."""
        if self._end(reason):
            self._abandon_exchange()

    def _end(self, reason: str) -> bool:
        """End the group, and return whether this was the call that did so."""
        with self._end_lock:
            if self._end_reason:
                return False
            self._end_reason = reason
            for process in self._processes:
                process.kill()
            for channel in self._channels.values():
                with suppress(OSError):
                    channel.socket.shutdown(socket.SHUT_RDWR)
            if self.links:
                self.links.close()
            for queue in (*self._replies.values(), self._reports):
                queue.put(bytearray())  # This wakes its reader, whose check then raises.
            return True

    def _abandon_exchange(self) -> None:
        """Run `on_lost` on a daemon thread, since NCCL's abort can block indefinitely."""
        if self.on_lost:
            thread = Thread(target=self.on_lost, name="abandon-exchange", daemon=True)
            thread.start()
            thread.join(_ABANDON_TIMEOUT_S)

    def _send_frames(self, frames: Iterable[tuple[int, bytes]]) -> None:
        for index, framed in frames:
            try:
                self._channels[index].send(framed)
            except OSError:
                self._lose(index, "takes no more messages")
        self.check()

    def _start_followers(self) -> None:
        awaited = {secrets.token_bytes(SECRET_BYTES): index for index in self._replies}
        with listen(self.host) as listener:
            for secret, index in awaited.items():
                join_info = JoinInfo(listener.getsockname()[:2], secret, index, self.size)
                self._processes.append(self._launcher.start(join_info))
            listener.settimeout(_HEARTBEAT_S)
            deadline = monotonic() + _START_TIMEOUT_S
            while awaited:
                for index in awaited.values():
                    if not self._processes[index - 1].alive() or monotonic() > deadline:
                        raise RankLost(f"Rank {index} of {self.size} did not start.")
                with suppress(TimeoutError):
                    if accepted := accept(listener, awaited):
                        channel, secret = accepted
                        self._add_follower(awaited.pop(secret), channel)

    def _add_follower(self, index: int, channel: Channel) -> None:
        channel.socket.settimeout(_START_TIMEOUT_S)
        self._channels[index] = channel
        Thread(target=self._listen, args=(index,), name=f"rank-{index}", daemon=True).start()

    def _listen(self, index: int) -> None:
        """Read one follower's messages, on a thread of its own, until the follower is lost."""
        channel = self._channels[index]
        with channel.socket:
            try:
                while True:
                    channel.await_message()
                    data = channel.read_frame()
                    message = unpack(data, _FromFollower)
                    if isinstance(message, _Failure):
                        self._lose(index, f"has failed: {message.reason}")
                        return
                    if isinstance(message, _Value):
                        self._replies[index].put(data)
                    elif isinstance(message, _Report):
                        self._reports.put(data)
            except DecodeError as error:
                self._lose(
                    index, f"sent a message that could not be read ({error}); {SAME_VERSION}"
                )
            except TimeoutError:
                self._lose(index, f"has been silent for {channel.socket.gettimeout():g} s")
            except (EOFError, OSError):
                self._lose(index, "has died")

    def _lose(self, index: int, how: str) -> None:
        with self._end_lock:
            if not self._end(f"Rank {index} of {self.size} {how}."):
                return
            if self._serving:
                logger.error(self._end_reason)
                self._launcher.lost()
        self._abandon_exchange()


class Follower(RankGroup):
    """A rank other than 0. Creating it joins the leader's group."""

    def __init__(self, join_info: JoinInfo, machine: str) -> None:
        connection = socket.create_connection(join_info.address)
        self.index = join_info.index
        self.size = join_info.size
        self.host = connection.getsockname()[0]
        self._channel = Channel(connection, server=False)
        self._channel.send(join_info.secret)
        self._unread: SimpleQueue[bytearray] | None = None  # set by `read_ahead`
        Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()
        self._choose_placement(machine)

    def broadcast(self, value: T, kind: Any) -> T:
        return self.receive(_Value[kind]).value

    def gather(self, value: T, kind: Any) -> list[T]:
        self._channel.send(frame(_Value(value)))
        return []

    def receive(self, kind: Any) -> Any:
        """Wait for the leader's next message. The process exits if the leader has hung up."""
        return unpack(self._unread.get() if self._unread else self._read_frame(), kind)

    def read_ahead(self) -> None:
        """Read messages as they come, so that the leader never waits for this rank's step."""
        if self._unread is None:
            unread = self._unread = SimpleQueue()

            def read() -> None:
                while True:
                    unread.put(self._read_frame())

            Thread(target=read, name="commands", daemon=True).start()

    def report(self, value: object) -> None:
        """Send a value to the leader's `next_report`."""
        self._channel.send(frame(_Report(value)))

    def fail(self, error: Exception) -> None:
        """Report an exception to the leader, which then ends the group."""
        self._channel.send(frame(_Failure(str(error).rstrip(".") or repr(error))))

    def _read_frame(self) -> bytearray:
        try:
            return self._channel.read_frame()
        except (EOFError, OSError):
            os._exit(0)

    def _send_heartbeats(self) -> None:
        """Send heartbeats, and exit the process when the leader hangs up.

        This thread has to exit, because the main one may be waiting for the leader in a kernel.
        """
        hang_ups = select.poll()
        hang_ups.register(self._channel.socket, select.POLLRDHUP)
        with suppress(OSError):
            while not hang_ups.poll(1000 * _HEARTBEAT_S):
                self._channel.send(frame(_Heartbeat()))
        os._exit(0)
