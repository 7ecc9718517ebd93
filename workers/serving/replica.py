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
from ..models.checkpoint import Checkpoint
from ..parallel.group import Leader
from .encoder_server import EncoderServer
from .generator_server import GeneratorServer
from .link_server import LinkServer
from .rank_actors import ActorLauncher

logger = logging.getLogger(__name__)


def own_worker_id() -> str:
    if ray.is_initialized():
        return serve.get_replica_context().replica_id.unique_id
    return f"local-{os.urandom(4).hex()}"  # Serve's local testing mode


class LinkedReplica:
    """Serve starts, checks, counts and stops it. Its requests come over links, not handles."""

    _stopping: asyncio.Task | None = None

    async def _listen(self, host: LinkServer, grace_s: float) -> None:
        interface, node = "127.0.0.1", "local"
        if ray.is_initialized():
            interface = ray.util.get_node_ip_address()
            node = ray.get_runtime_context().get_node_id()
        calm_collector()
        self._host, self._grace_s = host, grace_s
        self._handshake = link.make_handshake(await host.start(interface, node))

    async def make_handshake(self) -> Handshake:
        return self._handshake

    async def check_health(self) -> None:
        if not self._host.healthy:
            raise RuntimeError("The worker has died, has stalled or keeps failing.")

    async def __del__(self) -> None:
        if hasattr(self, "_handshake"):
            await self._stop()

    def _stop(self) -> asyncio.Task:
        """Drain and stop, once."""
        self._stopping = self._stopping or asyncio.create_task(self._host.stop(self._grace_s))
        return self._stopping


class WorkerReplica(LinkedReplica):
    async def __init__(self, model: ModelSettings, stall_timeout_s: float, grace_s: float) -> None:  # type: ignore[misc]
        route_logs()
        collect_seldom()
        launcher = ActorLauncher(model, stall_timeout_s) if ray.is_initialized() else None
        self._leader = Leader(model.tensor_parallel_size, launcher)
        # Not at the top: whoever builds the application has no need of torch.
        from ..building.assembly import build_engine
        from ..engine.loop import EngineLoop

        engine = build_engine(model, gpu_share=model.gpus_per_worker or 1.0, leader=self._leader)
        self._model, self._worker_info = model, engine.worker_info
        make_loop = partial(EngineLoop, engine)
        host = GeneratorServer(
            own_worker_id(), engine.worker_info, make_loop, model.max_requests, stall_timeout_s
        )
        await self._listen(host, grace_s)
        host.when_idle(engine.compile_grammar.index)  # or the first schema would pause all streams

    async def __del__(self) -> None:
        await super().__del__()
        if hasattr(self, "_leader"):
            self._leader.close()

    async def retire_if_outdated(self, wanted: FrontendVersion) -> None:
        """Drain, then fail the health check, if only a new worker would match the asking router."""
        if self._stopping or self._worker_info.matches(wanted):
            return
        stored = await asyncio.to_thread(
            lambda: Checkpoint.of(self._model, weights=False).frontend_version
        )
        if stored == wanted:
            logger.warning(
                "The files of %s have changed, so this worker retires.", self._model.name
            )
            self._stop()

    async def check_health(self) -> None:
        if self._stopping and self._stopping.done():
            raise RuntimeError("The model's tokenizer or config has changed since it was loaded.")
        await super().check_health()

    async def record_autoscaling_stats(self) -> dict[str, int]:
        return {"requests": self._host.requests}


class EncoderReplica(LinkedReplica):
    async def __init__(  # type: ignore[misc]
        self, settings: EncoderSettings, stall_timeout_s: float, grace_s: float
    ) -> None:
        route_logs()
        # Not at the top: whoever builds the application has no need of torch.
        from ..embedding.worker import EncoderWorker

        host = EncoderServer(own_worker_id(), EncoderWorker(settings), stall_timeout_s)
        await self._listen(host, grace_s)
