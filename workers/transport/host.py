"""Offers one engine loop to any number of routers."""

import asyncio
import logging
import os
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from ..engine.loop import EngineLoop
from ..protocol.card import WorkerCard
from ..protocol.errors import Overloaded, RequestError
from ..protocol.events import Report
from ..protocol.outputs import Output
from ..protocol.requests import Request
from . import link
from .socket_writer import SocketWriter

logger = logging.getLogger(__name__)

DECODING_REPORT_S = 0.1
LONG_PROMPT_TOKENS = 2048
DRAIN_POLL_S = 0.1


def _is_slow_to_prepare(request: Request) -> bool:
    extras = (request.grammar, request.adapter, request.media, request.prediction, request.resume)
    return any(extras) or len(request.prompt) > LONG_PROMPT_TOKENS


class WorkerHost:
    """Requests arrive on the event loop. Outputs leave straight from the engine thread."""

    def __init__(
        self,
        worker_id: str,
        card: WorkerCard,
        make_loop: Callable[..., EngineLoop],
        max_requests: int,
        stall_timeout_s: float,
    ) -> None:
        self._worker_id = worker_id
        self._card = card
        self._engine = make_loop(self._deliver)
        self._max_requests = max_requests
        self._stall_timeout_s = stall_timeout_s
        self._owners: dict[str, SocketWriter] = {}  # of each unfinished request
        self._tasks: set[asyncio.Task] = set()
        self._draining = False
        self._lock = threading.Lock()  # reports must leave in the order of their numbers
        self._routers: set[SocketWriter] = set()
        self._incarnation = secrets.token_hex(8)
        self._sequence = 0
        self._reported_at = 0.0
        self._admitting = self._prefilling = False

    async def start(self, host: str, node: str) -> link.Address:
        self._server = await asyncio.start_server(self._serve, host, 0, start_serving=False)
        self._address = link.Address(
            self._worker_id,
            os.getpid(),
            node,
            host,
            self._server.sockets[0].getsockname()[1],
            self._card,
            link.fingerprint(self._card.identity),
            router_secret=secrets.token_bytes(),
            worker_secret=secrets.token_bytes(),
        )
        self._engine.start()
        self._pulse = asyncio.create_task(self._beat())
        await self._server.start_serving()
        return self._address

    @property
    def requests(self) -> int:
        return len(self._owners)

    @property
    def healthy(self) -> bool:
        return self._engine.healthy(self._stall_timeout_s)

    async def stop(self, grace_s: float) -> None:
        """Ask for no more requests, and finish those here. The routers move any that are left."""
        self._draining = True
        self._report({})
        deadline = time.monotonic() + grace_s
        await asyncio.sleep(DRAIN_POLL_S)  # for those already on their way
        while self._owners and time.monotonic() < deadline:
            await asyncio.sleep(DRAIN_POLL_S)
        self._pulse.cancel()
        self._server.close()
        self._hang_up()
        if self.healthy:
            await asyncio.to_thread(self._engine.stop)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(link.HEARTBEAT_S)
            if not self.healthy:
                self._hang_up()
            elif time.monotonic() - self._reported_at > link.HEARTBEAT_S / 2:
                self._report({})

    def _hang_up(self) -> None:
        for router in tuple(self._routers):
            router.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        router = SocketWriter(writer)
        try:
            with suppress(EOFError, OSError):
                await link.expect_secret(reader, self._address.router_secret)
                if self.healthy:
                    router.send(self._address.worker_secret)
                    self._report({}, router)
                    while True:
                        self._handle(router, await link.receive(reader))
        finally:
            with self._lock:
                self._routers.discard(router)
            router.close()
            for request_id, owner in self._owners.copy().items():
                if owner is router:
                    self._cancel(request_id)

    def _handle(
        self, router: SocketWriter, message: link.Submit | link.Cancel | link.AskSnapshot
    ) -> None:
        match message:
            case link.Submit(request, moved) if moved or self.requests < self._max_requests:
                self._owners[request.id] = router
                task = asyncio.create_task(self._admit(router, request))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            case link.Submit(request):
                self._refuse(router, request, Overloaded("The worker's queue is full."))
            case link.Cancel(request_id):
                self._cancel(request_id)
            case link.AskSnapshot():
                self._report({}, router)

    async def _admit(self, router: SocketWriter, request: Request) -> None:
        try:
            if _is_slow_to_prepare(request):
                job = await asyncio.to_thread(self._engine.prepare, request)
            else:
                job = self._engine.prepare(request)
            if request.id in self._owners:  # it may have been cancelled meanwhile
                router.send(link.encode(link.Update(accepted=request.id)))
                self._engine.submit(job)
                self._admitting = True
        except RequestError as error:
            self._refuse(router, request, error)
        except Exception:
            logger.exception("Request %s could not be prepared.", request.id)
            self._refuse(router, request, RequestError("The worker could not start the request."))

    def _refuse(self, router: SocketWriter, request: Request, error: RequestError) -> None:
        self._owners.pop(request.id, None)
        router.send(link.encode(link.Update([Output(request.id, finished=True, error=error)])))

    def _cancel(self, request_id: str) -> None:
        if self._owners.pop(request_id, None):
            self._engine.cancel(request_id)

    def _deliver(self, outputs: list[Output]) -> None:
        by_router: dict[SocketWriter, list[Output]] = defaultdict(list)
        news, self._admitting = self._admitting or not outputs, False
        for output in outputs:
            if router := self._owners.get(output.request_id):
                by_router[router].append(output)
                if output.finished:
                    self._owners.pop(output.request_id, None)
                    news = True
        # A report travels with a last token, so the next turn of a chat finds this one's blocks.
        if news or self._prefilling or time.monotonic() - self._reported_at > DECODING_REPORT_S:
            self._report(by_router)
        else:
            for router, own in by_router.items():
                router.send(link.encode(link.Update(own)))

    def _report(
        self, outputs: Mapping[SocketWriter, list[Output]], asker: SocketWriter | None = None
    ) -> None:
        """Send every router its outputs and the next report, and `asker` a snapshot too."""
        with self._lock:
            events, load = self._engine.drain()
            self._sequence += 1
            self._reported_at, self._prefilling = time.monotonic(), load.prefill_tokens > 0
            report = Report(self._worker_id, self._incarnation, self._sequence, events, load)
            update = link.Update(report=report, stats=self._engine.stats, draining=self._draining)
            for router in self._routers:
                update.outputs = outputs.get(router, ())
                router.send(link.encode(update))
            if asker:
                snapshot = replace(report, events=self._engine.snapshot(), snapshot=True)
                asker.send(link.encode(replace(update, outputs=(), report=snapshot)))
                self._routers.add(asker)
