"""An encoder worker, as a Ray Serve replica."""

import os

import ray
from ray import serve

from ..configs.encoder import EncoderSettings
from .protocol.encoding import Encoded, EncoderRequest, EncoderStatus
from .protocol.errors import RequestError


class EncoderReplica:
    def __init__(self, settings: EncoderSettings, stall_timeout_s: float) -> None:
        # Not at the top: whoever builds the application has no need of torch.
        from .embedding.worker import EncoderWorker

        self._worker = EncoderWorker(settings)
        self._stall_timeout_s = stall_timeout_s

    async def encode(self, request: EncoderRequest) -> Encoded | RequestError:
        """A refusal is returned: Ray would log a raised one, and wrap it in a class of its own."""
        try:
            return await self._worker.encode(request)
        except RequestError as error:
            return error

    async def status(self) -> EncoderStatus:
        worker, recipe = self._worker, self._worker.model.recipe
        worker_id, node = "local", "local"  # in Serve's local testing mode
        if ray.is_initialized():
            worker_id = serve.get_replica_context().replica_id.unique_id
            node = ray.get_runtime_context().get_node_id()
        return EncoderStatus(
            worker_id,
            os.getpid(),
            node,
            worker.backend,
            recipe.reranks,
            recipe.max_tokens,
            worker.requests,
            worker.waiting_tokens,
        )

    async def check_health(self) -> None:
        if not self._worker.healthy(self._stall_timeout_s):
            raise RuntimeError("The encoder has stalled or keeps failing.")
