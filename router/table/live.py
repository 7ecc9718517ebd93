"""One entry of the table as one router serves it: its front end, its dispatcher and its gate."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray.serve.handle import DeploymentHandle

from ...configs.encoder import EncoderSettings
from ...configs.settings import ModelSettings, Settings
from ...workers.common.protocol.errors import Overloaded, Unavailable
from ...workers.common.protocol.messages import Handshake
from ...workers.common.protocol.version import FrontendVersion
from .. import cluster
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.encoders import EncoderDispatcher
from ..dispatch.generators import GeneratorDispatcher
from ..dispatch.reloading import FrontendReloader
from ..dispatch.telemetry.encoder_metrics import EncoderInstruments
from ..dispatch.telemetry.generation_metrics import GenerationInstruments, GenerationMetrics
from ..frontend.encoders import Encoder, PendingEncoder
from ..frontend.fingerprint import encoder_settings_digest
from ..frontend.lora.registry import AdapterRegistry
from ..routing.balancer import Balancer
from ..routing.policies import POLICIES
from .entries import MAIN, Entry, Phase, Role
from .gate import RequestGate
from .planning import RouterStatus
from .update_copies import UpdateCopies

if TYPE_CHECKING:
    from ..frontend.model import GeneratingModel

logger = logging.getLogger(__name__)

LINGER_S = 0.5  # a router keeps its hold on an on-demand model for this long after a request
LINK_S = 2.0  # the time for a router to find the workers that another router has found
RETRY_S = 5.0  # the pause before a front end that could not be built is tried again
HURRY_POLL_S = 0.03  # the time between two questions to Serve, while requests wait for a start
HURRY_FOR_S = 10.0  # A start or a wait that takes longer than this gains little from such haste.


@dataclass(frozen=True)
class RouterContext:
    """What all the models of one router share."""

    settings: Settings
    generation_instruments: GenerationInstruments
    encoder_instruments: EncoderInstruments
    update_copies: UpdateCopies
    on_change: Callable[[], None]  # is called when a front end changes or a request starts to wait


class LiveModel(ABC):
    """What a generating model and an encoder have in common. It is the catalog's `Admission`."""

    dispatcher: Dispatcher
    _max_waiting: int

    def __init__(
        self, entry: Entry, handles: Sequence[DeploymentHandle], context: RouterContext
    ) -> None:
        self.entry = entry
        self.name = entry.name
        self.gate = RequestGate(context.on_change)
        self.frontend: Any = None  # is set once it has been built
        self.error = ""  # why the front end could not be built
        self.is_listed = False  # whether this router's catalog has it
        self._handles = handles
        self._context = context
        self._admitted_at = 0.0
        self._tasks: list[asyncio.Task] = []

    @property
    def is_busy(self) -> bool:
        """Whether a request is using the model. A background one may have left the gate."""
        workers = self.dispatcher.connections()
        return bool(self.gate.running) or any(worker.requests for worker in workers)

    @abstractmethod
    async def build(self) -> None:
        """Read the model's files, and make its front end."""

    def start(self) -> None:
        """Build the front end and look for workers, in the background."""
        self._spawn(self._keep_building())
        self._spawn(self.dispatcher.start(restarted=True))

    async def stop(self) -> None:
        self.gate.close_for_good()
        for task in self._tasks:
            task.cancel()
        self.dispatcher.stop()
        for (application, _), handle in zip(self.entry.deployments, self._handles, strict=False):
            if application != MAIN:
                await handle.shutdown_async()

    def enter_at_once(self) -> bool:
        return self.gate.enter_at_once()

    def leave(self) -> None:
        self.gate.leave()

    async def enter(self) -> bool:
        """Wait until the model has workers, and keep them until `leave` is called.

        Returns False if the model was replaced or removed meanwhile.
        """
        if len(self.gate.waiting) >= self._max_waiting:
            raise Overloaded(f"The queue for {self.name!r} is full; try again soon.")
        timeout_s = self._context.settings.loading.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                return await self.gate.enter()
        except TimeoutError:
            raise Unavailable(f"{self.name!r} did not wake within {timeout_s:g} seconds.") from None

    def router_status(self) -> RouterStatus:
        """Return what this router needs of the entry. An idle on-demand model's gate closes."""
        entry = self.entry
        gate = self.gate
        is_busy = self.is_busy
        is_resident = entry.role == Role.LOADING or not entry.on_demand
        if not (is_resident or is_busy or time.monotonic() - gate.left_at < LINGER_S):
            gate.is_open = False
        return RouterStatus(
            keeps=gate.is_open or is_busy,
            wants=self.frontend is not None and (is_resident or bool(gate.waiting)),
            admitted_at=self._admitted_at,
            ready=self.frontend is not None and self.dispatcher.is_ready,
            error=self.error,
        )

    def follow(self, entry: Entry, router: str) -> None:
        """Open or close the gate as the entry says."""
        self.entry = entry
        may_send = self.is_listed and entry.has_workers and router in entry.holders
        if may_send and self._admitted_at != entry.woke_at and self._has_started():
            self._admitted_at = entry.woke_at
            self.gate.admit_waiting()  # each waking serves at least those who waited for it
        self.gate.is_open = (
            may_send and self._admitted_at == entry.woke_at and entry.phase == Phase.AWAKE
        )
        if self.gate.is_open:
            self.gate.admit_waiting()

    def workers(self) -> list[dict[str, Any]]:
        """Return its entries in `GET /workers`. Only a serving model's workers count as ready."""
        states = {Role.LOADING: {"state": "loading"}, Role.RETIRED: {"state": "draining"}}
        return [worker | states.get(self.entry.role, {}) for worker in self.dispatcher.workers()]

    @abstractmethod
    def version(self) -> str | None:
        """Return the version of the model that its workers have, if one has been met."""

    def _has_started(self) -> bool:
        """Whether requests can go on to the dispatcher, which holds them only for a short time."""
        ready_at = self.entry.ready_at
        return self.dispatcher.is_ready or 0 < ready_at < time.time() - LINK_S

    async def _handshakes(self, index: int) -> list[Handshake]:
        """Ask one deployment for its workers, unless it should have none."""
        while self.entry.deployed and self.entry.has_workers:
            found = await cluster.handshakes(self._handles[index], self.name)
            if found or time.time() - self.entry.woke_at > HURRY_FOR_S:
                return found
            await asyncio.sleep(HURRY_POLL_S)
        return []

    async def _keep_building(self) -> None:
        while self.frontend is None:
            try:
                await self.build()
                self.error = ""
            except Exception as error:
                self.error = str(error) or type(error).__name__
                logger.error("Could not read %s: %s", self.name, self.error)
                self._context.on_change()
                await asyncio.sleep(RETRY_S)

    def _install(self, frontend: Any) -> None:
        self.frontend = frontend
        self._context.on_change()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(work))


class LiveGenerator(LiveModel):
    """A generating model."""

    dispatcher: GeneratorDispatcher
    frontend: "GeneratingModel"
    adapters: AdapterRegistry

    def __init__(
        self,
        entry: Entry,
        settings: ModelSettings,
        handles: Sequence[DeploymentHandle],
        context: RouterContext,
    ) -> None:
        super().__init__(entry, handles, context)
        self.settings = settings
        self._max_waiting = settings.max_workers * settings.max_requests
        server = context.settings
        self.dispatcher = GeneratorDispatcher(
            settings,
            server.failover,
            Balancer(POLICIES[server.routing.policy], settings.block_size, learning=True),
            self._discover,
            GenerationMetrics(context.generation_instruments, settings.name),
            partial(self._handshakes, 1) if settings.prefill_workers else None,
        )
        self.dispatcher.control.within_budget = bool(server.memory_gb)
        self.dispatcher.control.new_update_id = partial(
            context.update_copies.begin_update, entry.key, settings.weight_updates.folder
        )
        if ray.is_initialized():
            store = cluster.SharedStore(f"control/{entry.key}")
            self.dispatcher.control.use_store(store, entry.added_at)

    async def build(self) -> None:
        # Imported late, so that the process that builds the application loads no transformers.
        from ..frontend.model import GeneratingModel

        frontend = await asyncio.to_thread(GeneratingModel, self.settings, self.dispatcher)
        self.adapters = await asyncio.to_thread(AdapterRegistry, {self.name: self.settings.lora})
        self.dispatcher.use_frontend(frontend.version)
        self._install(frontend)
        reloader = FrontendReloader(
            self.settings, self.dispatcher, self._install, self._retire_outdated
        )
        self._spawn(reloader.run())

    def version(self) -> str | None:
        worker_info = self.dispatcher.known_worker_info(self.dispatcher.frontend)
        return worker_info.version.id if worker_info and worker_info.version else None

    async def reset_cache(self, tenant: str | None) -> list[str]:
        """Empty the workers' caches. A sleeping model is woken only if it has a disk tier."""
        if self.is_listed and self.settings.kv_disk.path and await self.enter():
            try:
                await self.dispatcher.worker_info()
                return await self.dispatcher.reset_cache(tenant)
            finally:
                self.leave()
        should_have_workers = self.is_listed and not self.entry.on_demand
        if should_have_workers or self.dispatcher.connections():
            return await self.dispatcher.reset_cache(tenant)
        return []

    async def _discover(self) -> list[Handshake]:
        """Return the workers' handshakes, and refresh this router's rank, which can change."""
        self.dispatcher.balancer.set_rank(*cluster.own_rank())
        return await self._handshakes(0)

    async def _retire_outdated(self, wanted: FrontendVersion) -> None:
        for handle in self._handles:
            await cluster.ask_all(handle, "retire_if_outdated", wanted)


class LiveEncoder(LiveModel):
    """An embedding or reranking model. Which of the two it is, only its workers know."""

    dispatcher: EncoderDispatcher

    def __init__(
        self,
        entry: Entry,
        settings: EncoderSettings,
        handles: Sequence[DeploymentHandle],
        context: RouterContext,
    ) -> None:
        super().__init__(entry, handles, context)
        self.settings = settings
        self._max_waiting = settings.workers * settings.max_waiting_requests
        self.dispatcher = EncoderDispatcher(
            settings,
            context.settings.failover,
            partial(self._handshakes, 0),
            context.encoder_instruments,
        )
        self.dispatcher.on_join = lambda: self._install(self._described())

    async def build(self) -> None:
        if self.frontend is None:
            self._install(PendingEncoder(self.name, self._meet, self.settings.aliases))

    def version(self) -> str | None:
        return self.dispatcher.version or None

    async def _meet(self) -> Encoder:
        await self.dispatcher.meet()
        return self.frontend

    def _described(self) -> Encoder:
        dispatcher = self.dispatcher
        return dispatcher.kind(
            dispatcher.name,
            dispatcher.encode,
            dispatcher.max_tokens,
            self.settings.aliases,
            dispatcher.version,
            encoder_settings_digest(self.settings),
        )
