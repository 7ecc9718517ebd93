"""A generating worker, as a Ray Serve replica."""

import os
from functools import partial

import ray
from ray import serve

from ..configs.settings import ModelSettings
from .gc_tuning import calm_collector
from .transport.host import WorkerHost
from .transport.link import Address


class WorkerReplica:
    """Serve starts, checks, counts and stops it. Its requests come over links, not handles."""

    async def __init__(self, model: ModelSettings, stall_timeout_s: float, grace_s: float) -> None:  # type: ignore[misc]
        # Not at the top: whoever builds the application has no need of torch.
        from .assembly import build_engine
        from .engine.loop import EngineLoop

        if ray.is_initialized():
            worker_id = serve.get_replica_context().replica_id.unique_id
            host, node = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        else:  # Serve's local testing mode
            worker_id, host, node = f"local-{os.urandom(4).hex()}", "127.0.0.1", "local"
        engine = build_engine(model, gpu_share=model.gpus_per_worker or 1.0)
        calm_collector()
        self._grace_s = grace_s
        self._host = WorkerHost(
            worker_id, engine.card, partial(EngineLoop, engine), model.max_requests, stall_timeout_s
        )
        self._address = await self._host.start(host, node)

    async def address(self) -> Address:
        return self._address

    async def check_health(self) -> None:
        if not self._host.healthy:
            raise RuntimeError("The engine loop has died or stalled.")

    async def record_autoscaling_stats(self) -> dict[str, int]:
        return {"requests": self._host.requests}

    async def __del__(self) -> None:
        if hasattr(self, "_address"):
            await self._host.stop(self._grace_s)
