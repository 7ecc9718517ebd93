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

from ..common.protocol.errors import RequestError, Unavailable
from ..common.protocol.messages import Address, Cancel, EndQuarantine, Quarantine, Reset, TakeOver
from ..common.transport import link
from ..common.transport.codec import unpack
from .quarantine import QuarantineQueue
from .socket_writer import SocketWriter, writer_for

logger = logging.getLogger(__name__)

DRAIN_POLL_S = 0.1
IDLE_S = 2.0


class _AnyCommand(Struct):
    request_id: str


class LinkServer(ABC):
    """Listens, beats while the worker is healthy, and cancels the requests of a lost router."""

    commands: ClassVar[Any]  # the union of those that it takes

    def __init__(self, worker_id: str) -> None:
        self.worker_id = worker_id
        self._routers: set[SocketWriter] = set()
        self._owners: dict[str, SocketWriter] = {}  # of each unfinished request
        self._tasks: set[asyncio.Task] = set()
        self._draining = False
        self._trials = QuarantineQueue(self)
        self._commands = self.commands | Quarantine | EndQuarantine
        self._reported_at = self._heard_at = 0.0

    @property
    def requests(self) -> int:
        return len(self._owners)

    @property
    @abstractmethod
    def healthy(self) -> bool: ...

    async def start(self, host: str, node: str) -> Address:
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
        self._heartbeat = asyncio.create_task(self._beat())
        await self._server.start_serving()
        return self._address

    async def stop(self, grace_s: float) -> None:
        """Ask for no more requests, and finish those here. The routers move any that are left."""
        self._draining = True
        self._report()
        deadline = time.monotonic() + grace_s
        await asyncio.sleep(DRAIN_POLL_S)  # for those already on their way
        while self._busy() and time.monotonic() < deadline:
            await asyncio.sleep(DRAIN_POLL_S)
        self._heartbeat.cancel()
        self._server.close()
        self._hang_up()

    def when_idle(self, work: Callable[[], object]) -> None:
        """Do it once, on a thread, when a router has been linked a while and has sent nothing."""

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

    def announce(self) -> None:
        self._report()

    def has(self, request_id: str) -> bool:
        return request_id in self._owners

    def send_away(self) -> None:
        for request_id, router in self._owners.copy().items():
            if request_id not in self._trials.waiting:
                self._withdraw(request_id)
                self._refuse(router, request_id, Unavailable("Another request must run alone."))

    def is_empty(self) -> bool:
        return self._owners.keys() <= self._trials.waiting.keys()

    @abstractmethod
    def _join(self, router: SocketWriter) -> None:
        """Send a new router a snapshot, and add it to `_routers`."""

    @abstractmethod
    def _report(self) -> None:
        """Tell every router how the worker stands, and set `_reported_at`."""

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
        return bool(self._owners) or any(router.behind for router in tuple(self._routers))

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(link.HEARTBEAT_S)
            if not self.healthy:
                self._hang_up()
            elif time.monotonic() - self._reported_at > link.HEARTBEAT_S / 2:
                self._report()

    def _hang_up(self) -> None:
        for router in tuple(self._routers):
            router.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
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
        except ValidationError as error:  # the link's other requests must not suffer
            request_id = unpack(data, _AnyCommand).request_id
            logger.error("Request %s could not be read: %s", request_id, error)
            refusal = RequestError(f"The worker could not read the request: {error}.")
            self._refuse(router, request_id, refusal)
            return
        request_id, trials = command.request_id, self._trials
        if isinstance(command, Cancel):
            self._withdraw(request_id)
        elif isinstance(command, EndQuarantine):
            trials.clear(request_id)
        elif isinstance(command, Quarantine):
            trials.add_suspect(request_id, self._hold(router, command.command))
        elif trials.current is None or isinstance(command, Reset | TakeOver):
            self._admit(router, command)
        else:
            trials.waiting[request_id] = self._hold(router, command)

    def _hold(self, router: SocketWriter, command: Any) -> Callable[[], None]:
        """It has an owner meanwhile, so that it counts and can be cancelled."""
        self._owners[command.request_id] = router

        def start() -> None:
            del self._owners[command.request_id]
            self._admit(router, command)

        return start

    def _withdraw(self, request_id: str) -> None:
        if self._owners.pop(request_id, None) and not self._trials.waiting.pop(request_id, None):
            self._cancel(request_id)
