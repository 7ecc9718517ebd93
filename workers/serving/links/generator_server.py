"""The link server of a generating worker, which connects routers to one engine loop."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path

from ....configs.settings import AutoscalingSettings
from ...common.fairness import admits
from ...common.protocol.errors import InvalidRequest, Overloaded, RequestError
from ...common.protocol.events import Report
from ...common.protocol.messages import (
    Abort,
    Cancel,
    Generate,
    GeneratorAddress,
    GeneratorUpdate,
    MoveTo,
    Reset,
    TakeOver,
    TaskResult,
    UpdateTask,
    WarmUp,
)
from ...common.protocol.outputs import Output
from ...common.protocol.peers import WARM_UP_S
from ...common.protocol.requests import Request, Tenant
from ...common.protocol.scaling import ScalingStats
from ...common.protocol.worker_info import WorkerInfo
from ...common.transport import link
from ...engine.loop import EngineLoop
from ..commands import Barrier, ResetCache
from ..preparation import prepare
from ..scaling_meter import ScalingMeter
from ..training.control import WorkerControl
from .link_server import LinkServer
from .peers import Peers
from .socket_writer import SocketWriter

logger = logging.getLogger(__name__)

DECODING_REPORT_S = 0.1  # the interval between reports while requests only decode
SUCCESSORS_WAIT_S = 2.0  # how long a draining worker waits for a peer to ask for its prefixes


class GeneratorServer(LinkServer):
    """Takes requests on the event loop, and sends outputs straight from the engine's thread."""

    commands = Generate | Cancel | TakeOver | WarmUp | Reset | MoveTo | Abort | UpdateTask

    def __init__(
        self,
        worker_id: str,
        worker_info: WorkerInfo,
        make_loop: Callable[..., EngineLoop],
        max_requests: int,
        stall_timeout_s: float,
        weight_copies: Path = Path("weight_updates"),
        scaling: AutoscalingSettings | None = None,
    ) -> None:
        """`weight_copies` is the folder in which the files of weight updates are kept."""
        super().__init__(worker_id)
        self._worker_info = worker_info
        self._loop = make_loop(self._deliver)
        self._loop.limit_steps(stall_timeout_s)
        self._max_requests = max_requests
        self._tenants: dict[str, Tenant] = {}  # by request id; ended requests are pruned lazily
        self._client_ids: dict[str, str] = {}  # likewise
        self._preparing: dict[str, asyncio.Task] = {}
        self._held: set[str] = set()  # the requests that wait for a pause or an update to end
        self._control = WorkerControl(self, self._loop, worker_info, weight_copies)
        self._stall_timeout_s = stall_timeout_s
        self._lock = threading.Lock()  # Cache events must be sent in the order of their draining.
        self._admitting = False  # whether a request was submitted since the last delivery
        self._prefilling = False  # whether the last report had prompt tokens left to feed
        self._peers: Peers | None = None
        self._successors_due_s = 0.0
        self._barrier: Future | None = None
        self._warm_up: asyncio.Task | None = None
        self._meter = ScalingMeter(scaling) if scaling else None
        self._load = self._broadcast({}).load  # as last reported
        self._work_s = 0.0
        self._counted = self._loop.stats  # the engine's counters that `_work_s` covers

    @property
    def healthy(self) -> bool:
        return self._loop.healthy(self._stall_timeout_s)

    async def start(self, host: str, node: str) -> GeneratorAddress:
        self._loop.start()
        peer = None
        if self._loop.moves_pages and self._worker_info.worker_identity:
            self._peers = Peers(self._loop, self._worker_info.worker_identity)
            peer = await self._peers.start(self.worker_id, host)
        address = await super().start(host, node)
        fingerprint = link.fingerprint(self._worker_info.identity)
        return GeneratorAddress(
            **asdict(address), worker_info=self._worker_info, fingerprint=fingerprint, peer=peer
        )

    async def stop(self, grace_s: float) -> None:
        on_device, _ = self._loop.snapshot()
        if self._peers and self._routers and on_device.stored:
            self._successors_due_s = time.monotonic() + SUCCESSORS_WAIT_S
        await super().stop(grace_s)
        if self._peers:
            self._peers.stop()
        if self.healthy:
            await asyncio.to_thread(self._loop.stop)

    def scaling_stats(self) -> ScalingStats:
        """Return the figures for the autoscaler. Without autoscaling they are all zero."""
        if not self._meter:
            return ScalingStats()
        load = self._load
        stats = self._loop.stats
        fixed_s = (stats.steps - self._counted.steps) * load.rates.step_s
        self._work_s += max(0.0, stats.busy_s - self._counted.busy_s - fixed_s)
        self._counted = stats
        return self._meter.stats(load, self.requests, self._work_s)

    def is_empty(self) -> bool:
        """Whether the engine has no request left. The caller polls this.

        The engine must answer a command first, because one that is stuck keeps its last load.
        """
        if self._barrier is None:
            self._barrier = self._loop.execute(Barrier())
        if not self._barrier.done() or self._barrier.exception():
            return False
        self._barrier = None
        with self._lock:
            load = self._broadcast({}).load
        return not (load.running or load.waiting)

    def unfinished_requests(self) -> list[str]:
        return list(self._owners.copy())

    def started_requests(self) -> list[str]:
        return list(self._owners.copy().keys() - self._held - self._quarantine.waiting.keys())

    def give_back(self, request_ids: Sequence[str], aborted: bool) -> None:
        by_router: dict[SocketWriter, list[str]] = defaultdict(list)
        for request_id in request_ids:
            if router := self._owners.get(request_id):
                by_router[router].append(request_id)
                self._withdraw(request_id)
        for router, ids in by_router.items():
            update = GeneratorUpdate(aborted=ids) if aborted else GeneratorUpdate(returned=ids)
            router.send(link.frame(update))

    def announce(self) -> None:
        for router in tuple(self._routers):
            router.send(link.frame(GeneratorUpdate(control=self._control.status)))

    def _hang_up(self) -> None:
        """Close the links, after sending the digest of any exception that ended the engine.

        Routers compare these digests to tell whether one request keeps causing the same crash.
        """
        if crash := self._loop.crash:
            for router in tuple(self._routers):
                router.send(link.frame(GeneratorUpdate(crash=crash)))
        super()._hang_up()

    def _busy(self) -> bool:
        awaits_successors = bool(self._routers) and time.monotonic() < self._successors_due_s
        return (
            super()._busy()
            or awaits_successors
            or bool(self._peers and self._peers.open_connections)
        )

    def _admit(
        self,
        router: SocketWriter,
        command: Generate | TakeOver | WarmUp | Reset | MoveTo | Abort | UpdateTask,
    ) -> None:
        if isinstance(command, Generate):
            self._generate(router, command)
        elif isinstance(command, Reset):
            self._spawn(self._reset(router, command))
        elif isinstance(command, MoveTo):
            self._control.move_to(command.state)
        elif isinstance(command, Abort):
            self._abort(router, command)
        elif isinstance(command, WarmUp):
            self._spawn(self._answer_warm_up(router, command))
        elif not isinstance(command, TakeOver):
            self._spawn(self._run_task(router, command))
        elif self._peers and not self._draining:
            self._spawn(self._peers.take_over(command))

    async def _answer_warm_up(self, router: SocketWriter, command: WarmUp) -> None:
        """Answer once the warm-up has ended or has taken too long. It then goes on meanwhile."""
        if self._peers and not self._draining:
            self._warm_up = self._warm_up or self._spawn(self._peers.warm_up(command))
            await asyncio.wait([self._warm_up], timeout=WARM_UP_S)
            self.report()
        router.send(link.frame(GeneratorUpdate(warm=True)))

    def _abort(self, router: SocketWriter, command: Abort) -> None:
        """Abort requests by their replies' ids, with or without their prefix, like "cmpl-"."""
        ids = self.unfinished_requests()
        if command.client_ids is not None:
            wanted = set(command.client_ids)
            named = ((each, self._client_ids.get(each, "")) for each in ids)
            ids = [each for each, name in named if wanted & {name, name.split("-", 1)[-1]}]
        self.give_back(ids, aborted=True)
        result = TaskResult(command.request_id, str(len(ids)))
        router.send(link.frame(GeneratorUpdate(result=result)))

    async def _run_task(self, router: SocketWriter, task: UpdateTask) -> None:
        result = TaskResult(task.request_id)
        try:
            result.value = await self._control.run(task, lambda: router in self._routers)
        except Exception as error:  # Clients repeat a 500, which could not help.
            logger.warning("A weight update has failed: %s", error)
            cause = str(error).partition("\n")[0].rstrip(".")
            result.error = InvalidRequest(f"The weights were not updated: {cause}.")
        router.send(link.frame(GeneratorUpdate(result=result)))

    async def _reset(self, router: SocketWriter, command: Reset) -> None:
        """Reset the cache, and confirm that only after the routers have been sent the evictions."""
        try:
            disk_cleared = await asyncio.wrap_future(self._loop.execute(ResetCache(command.tenant)))
            await asyncio.wrap_future(disk_cleared)
            await asyncio.wrap_future(
                self._loop.execute(Barrier())
            )  # It collects the disk's events.
        except Exception:
            logger.exception("The cache could not be reset")
            return
        self.report()
        router.send(link.frame(GeneratorUpdate(reset=command.request_id)))

    def _generate(self, router: SocketWriter, command: Generate) -> None:
        """Admit a request, or refuse it if its tenant's share of the queue is full."""
        tenant = command.request.tenant
        count = self.requests
        if len(self._tenants) > 2 * count:
            self._tenants = {
                key: value for key, value in self._tenants.items() if key in self._owners
            }
            self._client_ids = {key: self._client_ids[key] for key in self._tenants}
        admitted = (
            other for request_id, other in self._tenants.items() if request_id in self._owners
        )
        if command.moved or admits(tenant, admitted, count, self._max_requests):
            self._tenants[command.request_id] = tenant
            self._client_ids[command.request_id] = command.request.client_id
            self._owners[command.request_id] = router
            if self._meter:
                self._meter.arrive(command.request_id, len(command.request.prompt))
            self._preparing[command.request_id] = self._spawn(self._submit(router, command.request))
        else:
            self._refuse(router, command.request_id, Overloaded("The worker's queue is full."))

    async def _submit(self, router: SocketWriter, request: Request) -> None:
        try:
            while not self._control.open.is_set():
                if self._control.has_failed:  # The router sent this before it heard of that.
                    self.give_back([request.id], aborted=False)
                    return
                self._held.add(request.id)
                await self._control.open.wait()
            self._held.discard(request.id)
            state = await prepare(self._loop, request)
        except RequestError as error:
            self._refuse(router, request.id, error)
            return
        finally:
            self._preparing.pop(request.id, None)
        router.send(link.frame(GeneratorUpdate(accepted=request.id)))
        self._loop.submit(state)
        self._admitting = True

    def _refuse(self, router: SocketWriter, request_id: str, error: RequestError) -> None:
        self._owners.pop(request_id, None)
        if self._meter:
            self._meter.forget(request_id)
        router.send(link.frame(GeneratorUpdate([Output(request_id, finished=True, error=error)])))

    def _cancel(self, request_id: str) -> None:
        if preparing := self._preparing.pop(request_id, None):
            preparing.cancel()
        self._held.discard(request_id)
        if self._meter:
            self._meter.forget(request_id)
        self._loop.cancel(request_id)

    def _deliver(self, outputs: list[Output]) -> None:
        """Send a step's outputs to their routers, with a report if one is due.

        This runs on the engine's thread.
        """
        by_router: dict[SocketWriter, list[Output]] = defaultdict(list)
        changed = self._admitting or not outputs
        self._admitting = False
        if self._meter:
            self._meter.observe(outputs, self._load)
        for output in outputs:
            if router := self._owners.get(output.request_id):
                by_router[router].append(output)
                if output.finished:
                    self._owners.pop(output.request_id, None)
                    changed = True
        # A report travels with a last token, so the next turn of a chat finds this one's blocks.
        if changed or self._prefilling or time.monotonic() - self._reported_at > DECODING_REPORT_S:
            with self._lock:
                self._broadcast(by_router)
        else:
            for router, router_outputs in by_router.items():
                router.send(link.frame(GeneratorUpdate(router_outputs)))

    def report(self) -> None:
        with self._lock:
            self._broadcast({})

    def _join(self, router: SocketWriter) -> None:
        with self._lock:
            load = self._broadcast({}).load  # The snapshot is as of this report.
            on_device, in_tiers = self._loop.snapshot()
            snapshot = Report(self.worker_id, on_device, load, in_tiers)
            update = self._update(snapshot, [])
            update.control = self._control.status
            router.send(link.frame(update))
            self._routers.add(router)

    def _broadcast(self, outputs: Mapping[SocketWriter, list[Output]]) -> Report:
        """Send every router its outputs and the next report. Call with the lock held."""
        report = Report(self.worker_id, *self._loop.drain())
        self._reported_at = time.monotonic()
        self._load = report.load
        self._prefilling = report.load.prefill_tokens > 0
        for router in tuple(self._routers):
            router.send(link.frame(self._update(report, outputs.get(router, []))))
        return report

    def _update(self, report: Report, outputs: list[Output]) -> GeneratorUpdate:
        return GeneratorUpdate(
            outputs,
            report=report,
            stats=self._loop.stats,
            draining=self._draining,
            quarantined=self._quarantine.current,
        )
