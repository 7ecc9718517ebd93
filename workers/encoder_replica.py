"""An encoder worker, as a Ray Serve replica."""

from ..configs.encoder import EncoderSettings
from .logs import route_logs
from .replica import LinkedReplica, own_worker_id
from .transport.encoder_host import EncoderHost


class EncoderReplica(LinkedReplica):
    async def __init__(  # type: ignore[misc]
        self, settings: EncoderSettings, stall_timeout_s: float, grace_s: float
    ) -> None:
        route_logs()
        # Not at the top: whoever builds the application has no need of torch.
        from .embedding.worker import EncoderWorker

        host = EncoderHost(own_worker_id(), EncoderWorker(settings), stall_timeout_s)
        await self._listen(host, grace_s)
