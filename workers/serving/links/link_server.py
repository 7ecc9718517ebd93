"""A worker's end of its links, to any number of routers."""

import asyncio
import logging
import os
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, ClassVar

from msgspec import Struct, ValidationError

from ...common.protocol.errors import RequestError, Unavailable
from ...common.protocol.messages import (
    Abort,
    Address,
    Cancel,
    EndQuarantine,
    MoveTo,
    Quarantine,
    Reset,
    TakeOver,
    UpdateTask,
    WarmUp,
)
from ...common.transport import link
from ...common.transport.codec import unpack
from ..quarantine import QuarantineQueue
from .socket_writer import SocketWriter, writer_for

logger = logging.getLogger(__name__)

DRAIN_POLL_S = 0.1
IDLE_S = 2.0

# No quarantine delays these commands.
_NOT_A_REQUEST = Reset | TakeOver | WarmUp | MoveTo | Abort | UpdateTask


class _AnyCommand(Struct):
    """The one field that every command has, to name a request whose command cannot be read."""

    request_id: str


class LinkServer(ABC):
    """What generating and encoding workers have in common as servers of routers.

    It accepts links, sends heartbeats while the worker is healthy, quarantines requests when told
    to, and cancels the requests of a router that it has lost.
    """

    commands: ClassVar[Any]  # the union of the command types that the subclass accepts

    def __init__(self, worker_id: str) -> None:
        self.worker_id = worker_id
        self._routers: set[SocketWriter] = set()
        self._owners: dict[str, SocketWriter] = {}  # the router of each unfinished request
        self._tasks: set[asyncio.Task] = set()
        self._draining = False
        self._quarantine = QuarantineQueue(self)
        self._commands = self.commands | Quarantine | EndQuarantine
        self._reported_at = 0.0  # when the routers were last sent the worker's state
        self._heard_at = 0.0  # when a router last sent a command

    @property
    def requests(self) -> int:
        """How many unfinished requests the worker has, from all routers."""
        return len(self._owners)

    @property
    @abstractmethod
    def healthy(self) -> bool: ...

    async def start(self, host: str, node: str) -> Address:
        """Listen on a free port of the interface `host`, and return the address for routers."""
        self._server = await link.listen(self._serve, host)
        self._address = Address(
            self.worker_id,
            os.getpid(),
            node,
            host,
            self._server.sockets[0].getsockname()[1],
            router_secret=secrets.token_bytes(),
            worker_secret=secrets.token_bytes(),
        )
        self._heartbeat = asyncio.create_task(self._send_heartbeats())
        await self._server.start_serving()
        return self._address

    async def stop(self, grace_s: float) -> None:
        """Drain: ask for no more requests, and finish the present ones within `grace_s`.

        The links then close, and the routers move any requests that are left.
        """
        self._draining = True
        self.report()
        deadline = time.monotonic() + grace_s
        await asyncio.sleep(DRAIN_POLL_S)  # Requests may already be on their way.
        while self._busy() and time.monotonic() < deadline:
            await asyncio.sleep(DRAIN_POLL_S)
        self._heartbeat.cancel()
        self._server.close()
        self._hang_up()

    def when_idle(self, work: Callable[[], object]) -> None:
        """Run `work` once, on a thread, after a router has been linked and silent for `IDLE_S`."""

        async def wait() -> None:
            since = time.monotonic()
            while time.monotonic() - since < IDLE_S:
                await asyncio.sleep(link.HEARTBEAT_S)
                if self._draining:
                    return
                since = max(since, self._heard_at)
                if self._owners or not self._routers:
                    since = time.monotonic()
            await asyncio.to_thread(work)

        self._spawn(wait())

    def has(self, request_id: str) -> bool:
        return request_id in self._owners

    def return_requests(self) -> None:
        for request_id, router in self._owners.copy().items():
            if request_id not in self._quarantine.waiting:
                self._withdraw(request_id)
                self._refuse(router, request_id, Unavailable("Another request must run alone."))

    def is_empty(self) -> bool:
        return self._owners.keys() <= self._quarantine.waiting.keys()

    @abstractmethod
    def _join(self, router: SocketWriter) -> None:
        """Send a new router a snapshot, and add it to `_routers`."""

    @abstractmethod
    def report(self) -> None:
        """Send every router the worker's state, and set `_reported_at`."""

    @abstractmethod
    def _admit(self, router: SocketWriter, command: Any) -> None:
        """Start a request and note its owner, or refuse it."""

    @abstractmethod
    def _refuse(self, router: SocketWriter, request_id: str, error: RequestError) -> None: ...

    @abstractmethod
    def _cancel(self, request_id: str) -> None:
        """Stop the work of a request that no longer has an owner."""

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _busy(self) -> bool:
        """Whether stopping now would cut a request short, or lose outputs that are not yet sent."""
        return bool(self._owners) or any(router.behind for router in tuple(self._routers))

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(link.HEARTBEAT_S)
            if not self.healthy:
                self._hang_up()
            elif time.monotonic() - self._reported_at > link.HEARTBEAT_S / 2:
                self.report()

    def _hang_up(self) -> None:
        for router in tuple(self._routers):
            router.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one router's link until it closes."""
        router = writer_for(writer)
        try:
            with suppress(EOFError, OSError):
                await link.expect_secret(reader, self._address.router_secret)
                if self.healthy:
                    router.send(self._address.worker_secret)
                    self._join(router)
                    while True:
                        self._handle(router, await link.read_frame(reader))
        finally:
            self._routers.discard(router)
            router.close()
            for request_id, owner in self._owners.copy().items():
                if owner is router:
                    self._withdraw(request_id)

    def _handle(self, router: SocketWriter, data: bytes) -> None:
        self._heard_at = time.monotonic()
        try:
            command = unpack(data, self._commands)
        except ValidationError as error:  # The link's other requests must not suffer.
            request_id = unpack(data, _AnyCommand).request_id
            logger.error("Request %s could not be read: %s", request_id, error)
            refusal = RequestError(f"The worker could not read the request: {error}.")
            self._refuse(router, request_id, refusal)
            return
        request_id = command.request_id
        if isinstance(command, Cancel):
            self._withdraw(request_id)
        elif isinstance(command, EndQuarantine):
            self._quarantine.release(request_id)
        elif isinstance(command, Quarantine):
            self._quarantine.add(request_id, self._hold_back(router, command.command))
        elif self._quarantine.current is None or isinstance(command, _NOT_A_REQUEST):
            self._admit(router, command)
        else:
            self._quarantine.waiting[request_id] = self._hold_back(router, command)

    def _hold_back(self, router: SocketWriter, command: Any) -> Callable[[], None]:
        """Hold a request back during a quarantine, and return the function that starts it.

        The request has an owner meanwhile, so that it is counted and can be cancelled.
        """
        self._owners[command.request_id] = router

        def start() -> None:
            del self._owners[command.request_id]
            self._admit(router, command)

        return start

    def _withdraw(self, request_id: str) -> None:
        """Drop a request, whether it has started or is held back."""
        if not self._owners.pop(request_id, None):
            return
        was_held_back = self._quarantine.waiting.pop(request_id, None)
        if not was_held_back:
            self._cancel(request_id)
