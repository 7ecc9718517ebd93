"""A router as a Ray Serve replica: it joins the HTTP API, the front ends and the dispatchers."""

import asyncio
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from prometheus_client import CollectorRegistry, Counter, Metric
from ray.serve.config import HTTPOptions
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.types import ASGIApp

from ..configs.access import AccessSettings
from ..configs.settings import ModelSettings, Settings
from ..workers.common.gc_tuning import calm_collector, collect_seldom
from ..workers.common.logs import route_logs, show_bare
from ..workers.common.protocol.errors import RequestError, Unavailable
from . import cluster, serve_proxy
from .api.server.listener import Listener
from .api.server.origins import Ingress
from .api.server.port_claims import new_server_id
from .api.server.shutdown import end_requests_after
from .api.tenants.registry import RouterUsage, Tenants, without_tenants
from .api.tenants.secret import load_secret
from .dispatch.connection import GeneratorConnection
from .dispatch.telemetry.page import MetricsPage
from .frontend.lora.registry import AdapterRegistry
from .frontend.lora.table import LocalStore, Store
from .log_context import request_log
from .table import store, update_copies
from .table.applications import Applications
from .table.changes import Changes
from .table.entries import Role
from .table.follower import TableFollower
from .table.live import LiveEncoder, LiveGenerator, LiveModel
from .table.platform import Platform

if TYPE_CHECKING:
    from .api.openai.responses.store import Found, StoreQuery
    from .api.server.tracing import Tracer


class RouterReplica:
    """The Serve application's ingress, which also implements the admin routes' `Operations`.

    A server's first routers start to listen once every model that is not on demand has a worker.
    """

    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        platform: Platform,
        deployments: Mapping[str, DeploymentHandle],
        http: HTTPOptions | None,
    ) -> None:
        """Build the router. With `http` it listens itself; without, Serve's proxy calls it."""
        route_logs()
        collect_seldom()
        if ray.is_initialized():
            do_without_torch()
        self._settings = settings
        self._listener: Listener | None = None
        self._registry = CollectorRegistry()
        self._refusals = _refusal_counter(self._registry)
        self._tenants = await asyncio.to_thread(_tenants, settings.api.access)
        self._registry.register(self._tenants)
        self._usage_sharing: asyncio.Task | None = None
        self._draining: asyncio.Task | None = None
        self._tracer = _tracer(settings.otlp_endpoint)
        applications = Applications(platform, deployments)
        table_store = store.TableStore(_shared(store.NAME))
        copies = update_copies.UpdateCopies(_shared(update_copies.NAME))
        self._follower = TableFollower(
            settings, platform, applications, table_store, copies, self._registry
        )
        self._follower.publish = self._publish
        self._adapters = _adapter_registry(settings.models)
        self._changes = Changes(
            settings,
            platform,
            self._follower,
            self._adapters,
            self._tell_routers,
            applications.can_change,
        )
        ingress = Ingress(http.host) if http else await asyncio.to_thread(serve_proxy.ingress)
        self._api = await asyncio.to_thread(self._build_api, ingress)
        await self._start_models(platform.build)
        if self._has_peers:
            self._usage_sharing = asyncio.create_task(
                self._tenants.share(partial(cluster.ask_peers, "tallies"))
            )
            ask_stores = partial(cluster.ask_peers, "answer_store_query")
            self._api.state.responses.share(ask_stores, settings.routers)
        calm_collector()
        if settings.log_requests:
            show_bare(request_log)
        if http:
            listener = Listener(self._api, http, settings.shutdown_grace_s)
            server_id = await asyncio.to_thread(
                _agreed_value, "server id", new_server_id().encode()
            )
            # Even a lone router shares its port, with the one that a deploy starts to replace it.
            await listener.start(shared=True, server_id=server_id.decode())
            self._listener = listener
        elif ray.is_initialized():
            self._draining = asyncio.create_task(self._drain_behind_proxy())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._api

    async def __del__(self) -> None:
        """Drain and stop. Serve awaits this when it removes the replica."""
        if self._listener:
            self._draining = asyncio.create_task(self._drain())
            await self._listener.stop()
        for task in filter(None, (self._draining, self._usage_sharing)):
            task.cancel()
        await self._follower.stop()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    async def ready(self) -> bool:
        """Return whether a generating model or, with only encoders, one of those can answer.

        One that is on demand can, and so can a server that has no models but could load one.
        """
        listed = self._follower.listed
        models = [each for each in listed if isinstance(each, LiveGenerator)] or listed
        return not models or any(
            each.entry.on_demand or each.dispatcher.is_ready for each in models
        )

    async def workers(self) -> list[dict[str, Any]]:
        """Describe every worker of the generating models."""
        return [worker for model in self._generators() for worker in model.workers()]

    async def encoders(self) -> list[dict[str, Any]]:
        """Describe every worker of the encoders."""
        encoders = [each for each in self._follower.models if isinstance(each, LiveEncoder)]
        return [worker for encoder in encoders for worker in encoder.workers()]

    async def reset_cache(self, model: str | None, tenant: str | None) -> list[str]:
        """Empty the workers' KV caches and all routers' text caches; return the workers' ids."""
        resets = await asyncio.gather(
            *(each.reset_cache(tenant) for each in self._generators(model))
        )
        if not self._has_peers:
            await self.forget_text(model, tenant)
        elif len(await cluster.ask_peers("forget_text", model, tenant)) < self._settings.routers:
            raise Unavailable("A router did not confirm the reset; try again.")
        return [worker for workers in resets for worker in workers]

    async def forget_text(self, model: str | None = None, tenant: str | None = None) -> None:
        """Empty this router's caches of prompts' text."""
        for each in self._generators(model):
            if each.frontend:
                await each.frontend.forget(tenant)

    async def metrics(self, with_tenants: bool, models: Collection[str] | None) -> bytes:
        """Render the Prometheus page of the whole server, asking the other routers for theirs."""
        routers = [await self.samples()]
        if self._has_peers:
            routers += await cluster.ask_peers("samples")
        if not with_tenants:
            routers = [(rank, without_tenants(families)) for rank, families in routers]
        fleets: dict[str, list[GeneratorConnection]] = defaultdict(list)
        for model in self._generators():
            fleets[model.name] += model.dispatcher.connections()
        return MetricsPage(fleets, dict(routers), self._settings.vllm_metrics, models).render()

    async def is_model_name(self, name: str) -> bool:
        """Read the table, and return whether a model that serves or loads has this name."""
        await self._follower.step()
        entries = self._follower.table.with_role(Role.SERVING, Role.LOADING)
        return any(name in entry.names for entry in entries)

    async def samples(self) -> tuple[str, list[Metric]]:
        """Return this router's rank and its own metrics, for whichever router renders the page."""
        return str(cluster.own_rank()[0]), list(self._registry.collect())

    async def tallies(self) -> RouterUsage:
        """Return this router's counts of the tenants' usage, for the other routers."""
        return self._tenants.tallies()

    async def answer_store_query(self, query: "StoreQuery") -> "Found":
        """Answer another router's query about the responses that this one has stored."""
        return self._api.state.responses.answer(query)

    async def follow_table(self) -> None:
        """Read the model table now, because another router has changed it."""
        await self._follower.catch_up()

    async def apply_config(self, settings: Settings) -> list[str]:
        """Serve the models of a config that was read again, and return a line for each change."""
        return await self._changes.apply_config(settings.served)

    def refused(self, status: int) -> None:
        """Count a request that was refused before it reached a dispatcher."""
        self._refusals.labels(status).inc()

    @property
    def _has_peers(self) -> bool:
        return self._settings.routers > 1 and ray.is_initialized()

    def _generators(self, name: str | None = None) -> list[LiveGenerator]:
        """Return the generating models of this name or alias, or else all of them."""
        return [
            model
            for model in self._follower.models
            if isinstance(model, LiveGenerator) and name in (None, *model.entry.names)
        ]

    async def _start_models(self, build: str) -> None:
        """Connect to the workers. A mark in Ray's store tells whether this is a restart."""
        starts = _shared("starts")
        restarted = await asyncio.to_thread(starts.get, build) is not None
        await self._follower.start(restarted)
        await asyncio.to_thread(starts.put, build, b"started", True)

    def _publish(self, models: list[LiveModel]) -> None:
        self._adapters.combine(
            [each.adapters for each in models if isinstance(each, LiveGenerator)]
        )
        self._api.state.context.catalog.serve(
            [model.frontend for model in models], {model.name: model for model in models}
        )

    async def _tell_routers(self) -> None:
        if self._has_peers:
            await cluster.ask_peers("follow_table")

    async def _drain(self) -> None:
        """End the requests that outlast the shutdown's grace period."""
        await end_requests_after(self._settings.shutdown_grace_s, self._end_requests)

    async def _drain_behind_proxy(self) -> None:
        await serve_proxy.told_to_stop()
        await self._drain()

    def _end_requests(self, error: RequestError) -> None:
        for model in self._follower.models:
            model.gate.refuse_waiting(error)
            model.dispatcher.end_all(error)

    def _build_api(self, ingress: Ingress) -> Starlette:
        # Imported late, so that the process that builds the application loads no transformers.
        from .api.app import create_app

        api = create_app(
            self._settings.api, [], self, self._adapters, self._tenants, self._tracer, ingress
        )
        api.state.model_changes = self._changes
        return api


def do_without_torch() -> None:
    """Keep transformers from importing torch, which would cost a router seconds and 200 MB."""
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _shared(table: str) -> Store:
    return cluster.SharedStore(table) if ray.is_initialized() else LocalStore()


def _adapter_registry(models: Sequence[ModelSettings]) -> AdapterRegistry:
    # The table is named after the allowed folders. A config with other folders thus starts an empty
    # table, and no adapter stays loaded from a folder that is no longer allowed.
    folders = sorted((model.name, model.lora.folder) for model in models if model.lora.folder)
    return AdapterRegistry({}, _shared(f"adapters/{folders}"))


def _tenants(access: AccessSettings) -> Tenants:
    has_keys = access.api_keys() or access.admin_keys()
    return Tenants(
        access, load_secret(partial(_agreed_value, "tenant secret")) if has_keys else None
    )


def _agreed_value(name: str, proposal: bytes) -> bytes:
    """Return the first value that any router of this server proposed under this name."""
    agreed = _shared("agreed")
    agreed.put(name, proposal, False)
    return agreed.get(name) or proposal


def _refusal_counter(registry: CollectorRegistry) -> Counter:
    text = "Requests refused before dispatch, by HTTP status."
    counter = Counter("prefixserve_requests_refused", text, ["status"], registry=registry)
    for status in (400, 401, 403, 404, 413):
        counter.labels(status)
    return counter


def _tracer(endpoint: str | None) -> "Tracer | None":
    if endpoint is None:
        return None
    from .api.server.tracing import Tracer  # takes a while to import

    return Tracer(endpoint)
