"""One router's loop over the table: it records its status, plans, and serves the result."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

from prometheus_client import CollectorRegistry
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from ...configs.settings import ModelSettings, Settings
from ...workers.common.protocol.errors import Unavailable
from .. import cluster
from ..dispatch.telemetry.encoder_metrics import EncoderInstruments
from ..dispatch.telemetry.generation_metrics import GenerationInstruments
from . import planning
from .applications import Applications
from .entries import Entry, Phase, Resources, Role, Table
from .live import HURRY_FOR_S, HURRY_POLL_S, LiveEncoder, LiveGenerator, LiveModel, RouterContext
from .planning import RouterStatus, ServeStatus
from .platform import Platform, settings_of
from .store import TableStore
from .update_copies import UpdateCopies

logger = logging.getLogger(__name__)

POLL_S = 0.25  # the time between two reads of the table
CHANGING_POLL_S = 0.05  # the same, while a model is starting, stopping or being waited for
OBSERVE_S = 5.0  # the time between two questions to Serve's controller
CHANGING_OBSERVE_S = 0.3
CLEAN_UP_S = 10.0  # A router that stops waits this long for Serve and the nodes.


class TableFollower:
    """Has a `LiveModel` for each entry of the table, and tells `publish` which of them serve."""

    def __init__(
        self,
        settings: Settings,
        platform: Platform,
        applications: Applications,
        store: TableStore,
        update_copies: UpdateCopies,
        registry: CollectorRegistry,
    ) -> None:
        self.table = Table()
        self.listed: list[LiveModel] = []  # the models that requests can name, in order
        self.publish: Callable[[list[LiveModel]], None] = lambda _: None
        self._settings = settings
        self._platform = platform
        self._applications = applications
        self._store = store
        self._models: dict[str, LiveModel] = {}  # by entry id
        self._published: list[Any] = []
        self._nudged = asyncio.Event()
        self._stepping = asyncio.Lock()
        self._context = RouterContext(
            settings,
            GenerationInstruments(registry),
            EncoderInstruments(registry),
            update_copies,
            self._nudged.set,
        )
        self._capacity: Resources = {}
        self._serve_status: ServeStatus | None = None  # what Serve has reported since the last step
        self._tasks: list[asyncio.Task] = []
        self._stepped = asyncio.Event()

    @property
    def models(self) -> list[LiveModel]:
        """Every model that this router knows, including those that are loading or retired."""
        return list(self._models.values())

    async def start(self, restarted: bool) -> None:
        """Take in the config's models, and return once this router can serve the table.

        A server's first routers wait until every model that is not on demand has a worker.
        """
        platform = self._platform
        self._capacity = await asyncio.to_thread(platform.capacity)
        table = await asyncio.to_thread(
            self._store.update,
            lambda table: planning.adopt(table, platform.build, platform.configured, time.time()),
        )
        configured = {entry.id for entry in platform.configured}
        starts = []
        for entry in table.with_role(Role.SERVING):
            model = self._add(entry)
            is_new = entry.id in configured and not restarted
            try:
                await model.build()
            except Exception:
                if is_new:
                    raise
                model.start()  # one model's lost files must not keep a router from the others
                continue
            if entry.has_workers:
                starts.append(model.dispatcher.start(restarted=not is_new or entry.on_demand))
            else:
                model.start()
        await asyncio.gather(*starts)
        await self.step()
        loops = [self._follow(), self._watch_serve(), self._delete_copies()]
        if self._applications.can_change:
            loops.append(self._hurry_serve())
        self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for model in self.models:
            await model.stop()
        if self._applications.can_change:
            with suppress(
                RayError, RayServeException, TimeoutError
            ):  # The controller may have died.
                await asyncio.wait_for(asyncio.to_thread(self._clean_up), CLEAN_UP_S)

    async def change(self, change: Callable[[Table], object]) -> None:
        """Edit the table, and follow the result."""
        await asyncio.to_thread(self._store.update, change)
        await self.step()
        self._nudged.set()

    async def step(self) -> None:
        """Bring the table and this router up to date with each other."""
        await asyncio.shield(self._step())  # a step that stopped halfway would leave a gate open

    async def catch_up(self) -> None:
        """Step until every serving model is listed here, or has failed to be."""
        await self.step()
        while any(
            model.entry.role == Role.SERVING and not (model.is_listed or model.error)
            for model in self.models
            if self.table.get(model.entry.id)
        ):
            await asyncio.sleep(CHANGING_POLL_S)

    def describe(self) -> Iterator[dict[str, Any]]:
        """Yield the entries of `GET /models`."""
        for entry in self.table.entries:
            model = self._models.get(entry.id)
            memory = entry.needs.get("memory")
            yield {
                "id": entry.name,
                "model": entry.settings["model"],
                "kind": "encoder" if entry.is_encoder else "model",
                "state": _state(entry, bool(model and model.dispatcher.is_ready)),
                "version": model.version() if model else None,
                "workers": len(model.dispatcher.fleet.ready) if model else 0,
                "on_demand": entry.on_demand,
                "memory_gb": memory and round(memory, 3),
                "source": "config" if entry.config_digest else "api",
                "error": entry.error or (model and model.error) or None,
            }

    async def _step(self) -> None:
        async with self._stepping:
            statuses = {entry_id: model.router_status() for entry_id, model in self._models.items()}
            serve_status = self._serve_status
            self._serve_status = None
            plan = partial(self._plan, statuses, serve_status)
            self.table = await asyncio.to_thread(self._store.update, plan)
            await self._apply(self.table)
            self._stepped.set()

    def _plan(
        self, statuses: dict[str, RouterStatus], serve_status: ServeStatus | None, table: Table
    ) -> None:
        now = time.time()
        planning.record_router_statuses(table, self._applications.router, statuses, now)
        if serve_status:
            planning.record_serve_status(table, serve_status, now)
        planning.advance(table, self._capacity, self._settings.loading.timeout_s, now)

    async def _apply(self, table: Table) -> None:
        for entry in table.with_role(Role.SERVING, Role.LOADING):
            if entry.id not in self._models:
                self._add(entry).start()
        for entry_id, reason in table.failures.items():
            if model := self._models.get(entry_id):
                model.gate.refuse_waiting(Unavailable(f"{model.name!r} did not start: {reason}"))
        self._list(table)
        gone = []
        for entry_id, model in self._models.items():
            if known := table.get(entry_id):
                model.follow(known, self._applications.router)
            elif not model.is_listed:
                gone.append(entry_id)
        for entry_id in gone:
            await self._models.pop(entry_id).stop()

    def _list(self, table: Table) -> None:
        """Publish the serving models. A replaced one stays until its successor has a front end."""
        earlier = {model.name: model for model in self.listed}
        listed = []
        for entry in table.with_role(Role.SERVING):
            model = self._models[entry.id]
            if model.frontend is not None:
                listed.append(model)
            elif entry.name in earlier and not model.error:
                listed.append(earlier[entry.name])
        for model in self.listed:
            if model not in listed:
                model.is_listed = False
                model.gate.close_for_good()
        for model in listed:
            model.is_listed = True
        self.listed = listed
        frontends = [model.frontend for model in listed]
        if list(map(id, frontends)) != list(map(id, self._published)):
            self._published = frontends
            self.publish(listed)

    def _add(self, entry: Entry) -> LiveModel:
        settings = settings_of(entry)
        handles = self._applications.handles(entry)
        model: LiveModel
        if isinstance(settings, ModelSettings):
            model = LiveGenerator(entry, settings, handles, self._context)
        else:
            model = LiveEncoder(entry, settings, handles, self._context)
        self._models[entry.id] = model
        return model

    @property
    def _is_changing(self) -> bool:
        return any(
            entry.role != Role.SERVING
            or entry.phase in (Phase.YIELDING, Phase.STOPPING)
            or entry.is_starting
            or entry.waiters
            or not entry.deployed
            for entry in self.table.entries
        )

    async def _follow(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(CHANGING_POLL_S if self._is_changing else POLL_S):
                    await self._nudged.wait()
            self._nudged.clear()
            try:
                await self.step()
            except Exception:
                logger.exception("The model table could not be followed; the models stay as is.")
                await asyncio.sleep(OBSERVE_S)

    async def _delete_copies(self) -> None:
        """Have one router keep deleting the weight updates of models that have left the table."""
        delete_others = self._context.update_copies.delete_others
        while True:
            await asyncio.sleep(OBSERVE_S)
            rank, _ = cluster.own_rank()
            try:
                if rank == 0:
                    await asyncio.to_thread(delete_others, lambda: self._store.read().entries)
            except Exception:
                logger.exception("The copies of earlier weight updates could not be deleted.")

    def _clean_up(self) -> None:
        """If the whole server is being deleted, delete what Serve would leave behind.

        A later deploy starts the models that the route loaded again, so they keep their updates.
        """
        if self._applications.delete_with_main():
            self._context.update_copies.delete_others(
                lambda: [entry for entry in self._store.read().entries if not entry.config_digest]
            )

    async def _hurry_serve(self) -> None:
        """Run the loop of Serve's controller often while a model starts or waits for room.

        Our configs slow that loop down, and a waking waits for it four times. Of the routers that
        wait for a model, only one does this.
        """
        while True:
            await self._stepped.wait()
            self._stepped.clear()
            while any(map(self._awaits_serve, self.table.entries)):
                with suppress(RayError):  # The controller is restarting.
                    await cluster.step_controller()
                await asyncio.sleep(HURRY_POLL_S)

    def _awaits_serve(self, entry: Entry) -> bool:
        routers = (
            dict.fromkeys(entry.holders, entry.woke_at) if entry.is_starting else entry.waiters
        )
        router = self._applications.router
        return router == min(routers, default=None) and time.time() - routers[router] < HURRY_FOR_S

    async def _watch_serve(self) -> None:
        """Keep asking Serve what it runs. One router also creates and deletes applications."""
        observed_at = -inf
        was_changing = False
        while True:
            await asyncio.sleep(CHANGING_POLL_S if self._is_changing else POLL_S)
            is_changing = self._is_changing
            interval_s = CHANGING_OBSERVE_S if is_changing or was_changing else OBSERVE_S
            if time.monotonic() - observed_at < interval_s:
                continue
            was_changing = is_changing
            try:
                serve_status = await asyncio.to_thread(self._applications.observe, self.table)
                self._serve_status = serve_status
                self._nudged.set()
                if self._applications.router == min(serve_status.running_routers, default=None):
                    await asyncio.to_thread(
                        lambda: self._applications.reconcile(self._store.read())
                    )
            except Exception:
                logger.exception("Serve's applications could not be brought up to date.")
                await asyncio.sleep(OBSERVE_S)
            observed_at = time.monotonic()


def _state(entry: Entry, has_ready_worker: bool) -> str:
    if entry.role != Role.SERVING:
        return "loading" if entry.role == Role.LOADING else "unloading"
    if entry.phase == Phase.AWAKE:
        return "ready" if has_ready_worker and entry.ready_at else "starting"
    if entry.phase == Phase.ASLEEP:
        return "waiting" if entry.waiters else "sleeping"
    return "stopping"
