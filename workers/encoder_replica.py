"""An encoder worker, as a Ray Serve replica."""

from ..configs.encoder import EncoderSettings
from .logs import route_logs
from .protocol.errors import RequestError
from .replica import LinkedReplica, own_worker_id
from .transport import protocol_1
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

    # Only a router of protocol 1 calls the two below. The first refusal goes to this worker's
    # log, and the second to the client.

    async def status(self) -> None:
        raise protocol_1.refusal(self._host.worker_id)

    async def encode(self, request: object) -> RequestError:
        return protocol_1.refusal(self._host.worker_id)
