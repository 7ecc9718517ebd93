"""A worker, as a Ray Serve replica."""

import asyncio
import logging
import os
from functools import partial

import ray
from ray import serve

from ...configs.encoder import EncoderSettings
from ...configs.settings import ModelSettings
from ..common.gc_tuning import calm_collector, collect_seldom
from ..common.logs import route_logs
from ..common.protocol.messages import Handshake
from ..common.protocol.version import FrontendVersion
from ..common.transport import link
from ..common.update_files import copies_folder
from ..models.checkpoint import Checkpoint
from ..parallel.group import Leader
from .links.encoder_server import EncoderServer
from .links.generator_server import GeneratorServer
from .links.link_server import LinkServer
from .rank_actors import ActorLauncher

logger = logging.getLogger(__name__)


def own_worker_id() -> str:
    """Return this replica's id, by which routers, logs and metrics name the worker."""
    if ray.is_initialized():
        return serve.get_replica_context().replica_id.unique_id
    return f"local-{os.urandom(4).hex()}"  # Serve's local testing mode


class LinkedReplica:
    """A replica whose requests come over links, and not through Serve's handles.

    Serve only starts it, checks its health, counts its requests and stops it.
    """

    _stopping: asyncio.Task | None = None

    async def _listen(self, server: LinkServer, served_name: str, grace_s: float) -> None:
        interface = "127.0.0.1"
        node = "local"
        if ray.is_initialized():
            interface = ray.util.get_node_ip_address()
            node = ray.get_runtime_context().get_node_id()
        calm_collector()
        self._server = server
        self._served_name = served_name
        self._grace_s = grace_s
        self._handshake = link.make_handshake(await server.start(interface, node))

    async def make_handshake(self, served_name: str | None = None) -> Handshake | None:
        """Return what a router needs to link to this worker, unless it asks for another model.

        That happens during a deploy which gives this worker's deployment to another model.
        """
        return self._handshake if served_name in (None, self._served_name) else None

    async def check_health(self) -> None:
        if not self._server.healthy:
            raise RuntimeError("The worker has died, has stalled or keeps failing.")

    async def __del__(self) -> None:
        if hasattr(self, "_handshake"):
            await self._stop()

    def _stop(self) -> asyncio.Task:
        """Start to drain and stop, unless that has begun, and return the task that does it."""
        self._stopping = self._stopping or asyncio.create_task(self._server.stop(self._grace_s))
        return self._stopping


class WorkerReplica(LinkedReplica):
    """A generating worker. Of several ranks, this process is rank 0."""

    async def __init__(self, model: ModelSettings, stall_timeout_s: float, grace_s: float) -> None:  # type: ignore[misc]
        route_logs()
        collect_seldom()
        launcher = ActorLauncher(model, stall_timeout_s) if ray.is_initialized() else None
        self._leader = Leader(model.ranks, launcher)
        # Imported here, so that the process which builds the application does not load torch.
        from ..building.assembly import build_engine
        from ..engine.loop import EngineLoop

        engine = build_engine(model, gpu_share=model.gpus_per_worker or 1.0, leader=self._leader)
        self._model = model
        self._worker_info = engine.worker_info
        make_loop = partial(EngineLoop, engine)
        server = GeneratorServer(
            own_worker_id(),
            engine.worker_info,
            make_loop,
            model.max_requests,
            stall_timeout_s,
            copies_folder(model.weight_updates.folder),
            model.autoscaling,
        )
        await self._listen(server, model.name, grace_s)
        # Index the vocabulary for grammars early, or the first schema would pause all streams.
        server.when_idle(engine.compile_grammar.index)

    async def __del__(self) -> None:
        await super().__del__()
        if hasattr(self, "_leader"):
            self._leader.close()

    async def retire_if_outdated(self, wanted: FrontendVersion) -> None:
        """Retire if the model's files now match a router's version, and this worker does not.

        The worker drains and then fails its health check, so that Serve starts a new one.
        """
        if self._stopping or self._worker_info.matches(wanted):
            return
        on_disk = await asyncio.to_thread(
            lambda: Checkpoint.of(self._model, weights=False).frontend_version
        )
        if on_disk == wanted:
            logger.warning(
                "The files of %s have changed, so this worker retires.", self._model.name
            )
            self._stop()

    async def check_health(self) -> None:
        if self._stopping and self._stopping.done():
            raise RuntimeError("The model's tokenizer or config has changed since it was loaded.")
        await super().check_health()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        assert isinstance(self._server, GeneratorServer)
        return self._server.scaling_stats()._asdict()


class EncoderReplica(LinkedReplica):
    """A worker that embeds or reranks."""

    async def __init__(  # type: ignore[misc]
        self, settings: EncoderSettings, stall_timeout_s: float, grace_s: float
    ) -> None:
        route_logs()
        # Imported here, so that the process which builds the application does not load torch.
        from ..building.tuning import check_encoder
        from ..embedding.worker import EncoderWorker

        worker = EncoderWorker(settings, check_encoder)
        server = EncoderServer(own_worker_id(), worker, stall_timeout_s)
        await self._listen(server, settings.name, grace_s)
