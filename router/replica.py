"""A router as a Ray Serve replica: it joins the HTTP API, the front ends and the dispatchers."""

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from prometheus_client import CollectorRegistry, Counter, Metric
from ray import serve
from ray.serve.config import HTTPOptions
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.types import ASGIApp

from ..configs.access import AccessSettings
from ..configs.encoder import EncoderSettings
from ..configs.settings import ModelSettings, Settings
from ..workers.common.gc_tuning import calm_collector, collect_seldom
from ..workers.common.logs import route_logs, show_bare
from ..workers.common.protocol.errors import RequestError, Unavailable
from ..workers.common.protocol.messages import Handshake
from ..workers.common.protocol.version import FrontendVersion
from . import cluster, serve_proxy
from .api.server.listener import Listener
from .api.server.origins import Ingress
from .api.server.port_claims import new_server_id
from .api.server.shutdown import end_requests_after
from .api.tenants.registry import RouterUsage, Tenants, without_tenants
from .api.tenants.secret import load_secret
from .dispatch.dispatcher import Dispatcher
from .dispatch.encoders import EncoderDispatcher
from .dispatch.generators import GeneratorDispatcher
from .dispatch.reloading import FrontendReloader
from .dispatch.telemetry.encoder_metrics import EncoderInstruments
from .dispatch.telemetry.generation_metrics import GenerationInstruments, GenerationMetrics
from .dispatch.telemetry.page import MetricsPage
from .frontend.encoders import Embedder, Encoder, PendingEncoder, Reranker
from .frontend.fingerprint import encoder_settings_digest
from .frontend.lora.registry import AdapterRegistry
from .frontend.lora.table import LocalStore
from .log_context import request_log
from .routing.balancer import Balancer
from .routing.policies import POLICIES

if TYPE_CHECKING:
    from .api.server.tracing import Tracer
    from .frontend.model import GeneratingModel


class RouterReplica:
    """The Serve application's ingress, which also implements the admin routes' `Operations`.

    A server's first routers start to listen once every model has a worker.
    """

    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        workers: Sequence[DeploymentHandle],
        prefillers: Mapping[str, DeploymentHandle],
        encoders: Sequence[DeploymentHandle],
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
        self._reloaders: list[asyncio.Task] = []
        instruments = GenerationInstruments(self._registry)
        self._generators = [
            self._make_dispatcher(model, handle, prefillers.get(model.name), instruments)
            for model, handle in zip(settings.models, workers, strict=True)
        ]
        encoder_instruments = EncoderInstruments(self._registry)
        self._encoders = [
            EncoderDispatcher(
                encoder,
                settings.failover,
                partial(cluster.handshakes, handle),
                encoder_instruments,
                handle.make_handshake.remote if encoder.on_demand else None,
            )
            for encoder, handle in zip(settings.encoders, encoders, strict=True)
        ]
        self._generating = await asyncio.to_thread(self._generating_models)
        for dispatcher, frontend in zip(self._generators, self._generating, strict=True):
            dispatcher.use_frontend(frontend.version)
        self._adapters = await asyncio.to_thread(_adapter_registry, settings.models)
        await self._start_dispatchers()
        self._tracer = _tracer(settings.otlp_endpoint)
        ingress = Ingress(http.host) if http else await asyncio.to_thread(serve_proxy.ingress)
        self._api = self._build_api(self._generating, ingress)
        self._follow_versions(workers, prefillers)
        if self._has_peers:
            self._usage_sharing = asyncio.create_task(
                self._tenants.share(partial(_ask_peers, "tallies"))
            )
        calm_collector()
        if settings.log_requests:
            show_bare(request_log)
        if http:
            listener = Listener(self._api, http, settings.shutdown_grace_s)
            server_id = await asyncio.to_thread(
                _agreed_value, "server id", new_server_id().encode()
            )
            await listener.start(shared=settings.routers > 1, server_id=server_id.decode())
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
        for task in filter(None, (self._draining, self._usage_sharing, *self._reloaders)):
            task.cancel()
        for dispatcher in self._dispatchers():
            dispatcher.stop()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    async def ready(self) -> bool:
        """Return whether a generating worker is ready or, with only encoders, one of theirs is."""
        if self._generators:
            return any(dispatcher.is_ready for dispatcher in self._generators)
        if all(encoder.on_demand for encoder in self._settings.encoders):
            return True
        return any(dispatcher.is_ready for dispatcher in self._encoders)

    async def workers(self) -> list[dict[str, Any]]:
        """Describe every worker of the generating models."""
        return [worker for dispatcher in self._generators for worker in dispatcher.workers()]

    async def encoders(self) -> list[dict[str, Any]]:
        """Describe every worker of the encoders."""
        return [worker for dispatcher in self._encoders for worker in dispatcher.workers()]

    async def reset_cache(self, model: str | None, tenant: str | None) -> list[str]:
        """Empty the workers' KV caches and all routers' text caches; return the workers' ids."""
        chosen = [each for each in self._generators if model in (None, each.name)]
        resets = await asyncio.gather(*(each.reset_cache(tenant) for each in chosen))
        if not self._has_peers:
            await self.forget_text(model, tenant)
        elif len(await _ask_peers("forget_text")) < self._settings.routers:
            raise Unavailable("A router did not confirm the reset; try again.")
        return [worker for workers in resets for worker in workers]

    async def forget_text(self, model: str | None = None, tenant: str | None = None) -> None:
        """Empty this router's caches of prompts' text."""
        for frontend in self._generating:
            if model in (None, frontend.name):
                await frontend.forget(tenant)

    async def metrics(self, with_tenants: bool) -> bytes:
        """Render the Prometheus page of the whole server, asking the other routers for theirs."""
        routers = [await self.samples()]
        if self._has_peers:
            routers += await _ask_peers("samples")
        if not with_tenants:
            routers = [(rank, without_tenants(families)) for rank, families in routers]
        fleets = {each.name: each.connections() for each in self._generators}
        return MetricsPage(fleets, dict(routers), self._settings.vllm_metrics).render()

    async def samples(self) -> tuple[str, list[Metric]]:
        """Return this router's rank and its own metrics, for whichever router renders the page."""
        return str(cluster.own_rank()[0]), list(self._registry.collect())

    async def tallies(self) -> RouterUsage:
        """Return this router's counts of the tenants' usage, for the other routers."""
        return self._tenants.tallies()

    def refused(self, status: int) -> None:
        """Count a request that was refused before it reached a dispatcher."""
        self._refusals.labels(status).inc()

    @property
    def _has_peers(self) -> bool:
        return self._settings.routers > 1 and ray.is_initialized()

    async def _start_dispatchers(self) -> None:
        """Connect to the workers. A mark in Ray's store tells whether this is a restart."""
        names = " ".join(each.name for each in self._settings.served)
        starts = cluster.SharedStore("starts") if ray.is_initialized() else LocalStore()
        restarted = await asyncio.to_thread(starts.get, names) is not None
        await asyncio.gather(*(each.start(restarted) for each in self._dispatchers()))
        await asyncio.to_thread(starts.put, names, b"started", True)

    def _follow_versions(
        self, workers: Sequence[DeploymentHandle], prefillers: Mapping[str, DeploymentHandle]
    ) -> None:
        """Keep each model's frontend end at the version that its workers have."""
        for index, model in enumerate(self._settings.models):
            handles = [workers[index]]
            if model.name in prefillers:
                handles.append(prefillers[model.name])
            reloader = FrontendReloader(
                model,
                self._generators[index],
                partial(self._replace_generating, index),
                partial(_retire_outdated, handles),
            )
            self._reloaders.append(asyncio.create_task(reloader.run()))
        for dispatcher, encoder in zip(self._encoders, self._settings.encoders, strict=True):
            dispatcher.on_join = partial(self._replace_encoder, dispatcher, encoder)

    def _replace_generating(self, index: int, model: "GeneratingModel") -> None:
        self._generating[index] = model
        self._api.state.context.catalog.replace(model)

    def _replace_encoder(self, dispatcher: EncoderDispatcher, encoder: EncoderSettings) -> None:
        self._api.state.context.catalog.replace(_encoder_frontend(dispatcher, encoder))

    async def _drain(self) -> None:
        """End the requests that outlast the shutdown's grace period."""
        await end_requests_after(self._settings.shutdown_grace_s, self._end_requests)

    async def _drain_behind_proxy(self) -> None:
        await serve_proxy.told_to_stop()
        await self._drain()

    def _end_requests(self, error: RequestError) -> None:
        for dispatcher in self._dispatchers():
            dispatcher.end_all(error)

    def _dispatchers(self) -> list[Dispatcher]:
        return [*self._generators, *self._encoders]

    def _make_dispatcher(
        self,
        model: ModelSettings,
        handle: DeploymentHandle,
        prefillers: DeploymentHandle | None,
        instruments: GenerationInstruments,
    ) -> GeneratorDispatcher:
        balancer = Balancer(
            POLICIES[self._settings.routing.policy], model.block_size, learning=True
        )
        discover = partial(_discover, handle, balancer)
        meter = GenerationMetrics(instruments, model.name)
        discover_prefillers = partial(cluster.handshakes, prefillers) if prefillers else None
        return GeneratorDispatcher(
            model, self._settings.failover, balancer, discover, meter, discover_prefillers
        )

    def _generating_models(self) -> list["GeneratingModel"]:
        # Imported late, so that the process that builds the application loads no transformers.
        from .frontend.model import GeneratingModel

        return [
            GeneratingModel(model, dispatcher)
            for model, dispatcher in zip(self._settings.models, self._generators, strict=True)
        ]

    def _build_api(self, generating: Sequence["GeneratingModel"], ingress: Ingress) -> Starlette:
        from .api.app import create_app

        encoding = [
            _encoder_frontend(dispatcher, encoder)
            for dispatcher, encoder in zip(self._encoders, self._settings.encoders, strict=True)
        ]
        served: list[Any] = [*generating, *encoding]
        return create_app(
            self._settings.api, served, self, self._adapters, self._tenants, self._tracer, ingress
        )


def do_without_torch() -> None:
    """Keep transformers from importing torch, which would cost a router seconds and 200 MB."""
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _encoder_frontend(
    dispatcher: EncoderDispatcher, encoder: EncoderSettings
) -> Encoder | PendingEncoder:
    """Return an encoder's front end, or a placeholder if none of its workers is connected."""
    aliases = encoder.aliases
    digest = encoder_settings_digest(encoder)

    def build() -> Encoder:
        kind = Reranker if dispatcher.reranks else Embedder
        return kind(
            dispatcher.name,
            dispatcher.encode,
            dispatcher.max_tokens,
            aliases,
            dispatcher.version,
            digest,
        )

    async def meet() -> Encoder:
        await dispatcher.meet()
        return build()

    return build() if dispatcher.fleet.workers else PendingEncoder(dispatcher.name, meet, aliases)


def _adapter_registry(models: Sequence[ModelSettings]) -> AdapterRegistry:
    # The table is named after the allowed folders. A config with other folders thus starts an empty
    # table, and no adapter stays loaded from a folder that is no longer allowed.
    folders = sorted((model.name, model.lora.folder) for model in models if model.lora.folder)
    store = cluster.SharedStore(f"adapters/{folders}") if ray.is_initialized() else None
    return AdapterRegistry({model.name: model.lora for model in models}, store)


def _tenants(access: AccessSettings) -> Tenants:
    has_keys = access.api_keys() or access.admin_keys()
    return Tenants(
        access, load_secret(partial(_agreed_value, "tenant secret")) if has_keys else None
    )


def _agreed_value(name: str, proposal: bytes) -> bytes:
    """Return the first value that any router of this server proposed under this name."""
    store = cluster.SharedStore("agreed") if ray.is_initialized() else LocalStore()
    store.put(name, proposal, False)
    return store.get(name) or proposal


async def _ask_peers(method: str) -> list[Any]:
    """Call a method on every router of this server, this one included."""
    peers = serve.get_deployment_handle(serve.get_replica_context().deployment)
    return await cluster.ask_all(peers, method)


async def _retire_outdated(handles: Sequence[DeploymentHandle], wanted: FrontendVersion) -> None:
    for handle in handles:
        await cluster.ask_all(handle, "retire_if_outdated", wanted)


async def _discover(handle: DeploymentHandle, balancer: Balancer) -> list[Handshake]:
    """Return the workers' handshakes, and refresh this router's rank, which scaling can change."""
    balancer.set_rank(*cluster.own_rank())
    return await cluster.handshakes(handle)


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
