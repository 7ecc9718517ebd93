"""TCP in memory, beneath asyncio's streams: bytes come in order, late, or not at all."""

import asyncio
from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

from .world import Process

LATENCY_S = 0.0002, 0.002
END, RESET = "end", "reset"


@dataclass
class Path:
    """The state of the network between two machines, in both directions."""

    cut_until: float = 0.0
    slow_until: float = 0.0
    slow_s: float = 0.0  # the most that slowness adds
    garbles_until: float = 0.0  # until then, pages of KV arrive with a flipped bit


class Network:
    """The listening ports, and the paths between machines."""

    def __init__(self, world):
        self.world = world
        self.numbers = count(1)  # for ports and sockets
        self.listeners = {}  # by port
        self._paths = defaultdict(Path)

    def path(self, one, other):
        return self._paths[frozenset((one.name, other.name))]

    def arrival(self, path):
        """Return when data that is sent now would arrive."""
        now, rng = self.world.now, self.world.rng
        slow_s = rng.uniform(0, path.slow_s) if now < path.slow_until else 0.0
        return max(now, path.cut_until) + rng.uniform(*LATENCY_S) + slow_s


class Machine(Process):
    """A process with sockets."""

    def __init__(self, network, name):
        super().__init__(network.world, name)
        self.network = network
        self.sockets = []
        self.vanished = False

    def kill(self, vanish=False):
        """Kill the process. If its machine vanishes too, the other ends are not told."""
        super().kill()
        self.vanished = vanish
        for socket in self.sockets[:]:
            socket.abort()

    async def create_server(self, make_protocol, host, port, **options):
        port = next(self.network.numbers)
        listener = SimpleNamespace(machine=self, make_protocol=None)
        self.network.listeners[port] = listener

        async def start_serving():
            listener.make_protocol = make_protocol

        return SimpleNamespace(
            sockets=[SimpleNamespace(getsockname=lambda: (host, port), setsockopt=lambda *_: None)],
            start_serving=start_serving,
            close=lambda: setattr(listener, "make_protocol", None),
        )

    async def create_connection(self, make_protocol, host, port, **options):
        listener = self.network.listeners[port]
        other = listener.machine
        path = self.network.path(self, other)
        await asyncio.sleep(self.network.arrival(path) - self.time())
        if other.vanished:
            await self.create_future()
        if other.dead or not listener.make_protocol:
            raise ConnectionRefusedError(f"nothing listens on {host}:{port}")
        near, far = Socket(self, path), Socket(other, path)
        near.other, far.other = far, near
        near.open(make_protocol)
        other.call_soon(far.open, listener.make_protocol)
        return near, near.protocol

    def add_writer(self, socket, flush):
        def write():
            self.add_writer(socket, flush)
            flush()

        self.remove_writer(socket)
        socket.writable = self.call_later(self.world.rng.uniform(0, 0.1), write)

    def remove_writer(self, socket):
        if socket.writable:
            socket.writable.cancel()


class Socket(asyncio.Transport):
    """One end of a connection. It is also the raw socket that a `SocketWriter` takes from it."""

    family = type = None

    def __init__(self, machine, path):
        super().__init__({"socket": self})
        self.machine = machine
        self.path = path
        self.number = next(machine.network.numbers)
        self.other = self.protocol = self.writable = None
        self._world = machine.world
        self._closing = False
        self._in_flight = deque()
        self._arrives_at = 0.0
        machine.sockets.append(self)

    def open(self, make_protocol):
        if not self._closing:
            self.protocol = make_protocol()
            self.protocol.connection_made(self)

    def write(self, data):
        if isinstance(data, memoryview) and self._world.now < self.path.garbles_until:
            self._world.note("page garbled", self.machine.name)
            data = bytes([data[0] ^ 1, *data[1:]])
        if not self._closing:
            self._transmit(bytes(data))

    def is_closing(self):
        return self._closing

    def close(self):
        self._close(END)

    def abort(self):
        self._close(RESET)

    def reset(self):
        """Reset the connection, as something between its two ends might."""
        self._close(RESET, ConnectionResetError("reset"))

    def send(self, data):
        """Write as a non-blocking socket does: a slow link takes a part, and a cut one nothing."""
        now, size = self._world.now, len(data)
        if now < self.path.cut_until:
            raise BlockingIOError
        if now < self.path.slow_until:
            size = min(size, self._world.rng.randint(1, 2 * size))
        self.write(data[:size])
        return size

    def fileno(self):
        return self

    def setblocking(self, flag):
        assert not flag

    def shutdown(self, how):
        self.close()

    def _close(self, last, error=None):
        if self._closing:
            return
        self._closing = True
        self.machine.sockets.remove(self)
        if last is RESET and self._in_flight:  # The data in flight may end at any byte.
            rng = self._world.rng
            *whole, torn = list(self._in_flight)[: rng.randint(1, len(self._in_flight))]
            self._in_flight = deque([*whole, torn[: rng.randint(1, len(torn))]])
        if not self.machine.vanished:
            self._transmit(last)
        if self.protocol:
            self.machine.call_soon(self.protocol.connection_lost, error)

    def _transmit(self, item):
        self._in_flight.append(item)
        self._arrives_at = max(self._arrives_at, self.machine.network.arrival(self.path))
        self.other.machine.call_at(self._arrives_at, self._arrive)

    def _arrive(self):
        item = self._in_flight.popleft() if self._in_flight else None
        other = self.other
        if item is None or other.is_closing():
            return
        if item is RESET:
            other.reset()
        elif item is END:
            other.protocol.eof_received()
        else:
            other.protocol.data_received(item)
