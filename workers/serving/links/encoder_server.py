"""The link server of an encoding worker, which answers the requests of routers."""

import asyncio
import logging
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from ...common.protocol.encoding import Encoded, EncoderRequest, EncoderStatus, TokenizeRequest
from ...common.protocol.errors import RequestError
from ...common.protocol.messages import Cancel, Embed, EncoderUpdate, Rerank, Tokenize
from ...common.transport import link
from .link_server import LinkServer
from .socket_writer import SocketWriter

if TYPE_CHECKING:
    from ...embedding.worker import EncoderWorker

logger = logging.getLogger(__name__)


class EncoderServer(LinkServer):
    """Runs each request as a task, and reports whenever one joins or leaves the queue."""

    commands = Embed | Rerank | Tokenize | Cancel

    def __init__(self, worker_id: str, worker: "EncoderWorker", stall_timeout_s: float) -> None:
        super().__init__(worker_id)
        self._worker = worker
        self._stall_timeout_s = stall_timeout_s
        self._running: dict[str, asyncio.Task] = {}

    @property
    def healthy(self) -> bool:
        return self._worker.healthy(self._stall_timeout_s)

    def is_empty(self) -> bool:
        return not (self._running or self._worker.busy)

    def _admit(self, router: SocketWriter, command: Embed | Rerank | Tokenize) -> None:
        request_id = command.request_id
        self._owners[request_id] = router
        task = self._spawn(self._answer(router, request_id, command.request))
        self._running[request_id] = task
        task.add_done_callback(lambda _: self._forget(request_id))

    async def _answer(self, router: SocketWriter, request_id: str, request: EncoderRequest) -> None:
        try:
            answer = await self._worker.encode(request, self.report)
            if not isinstance(request, TokenizeRequest):
                answer = replace(answer, token_ids=())
            router.send(link.frame(self._update(request_id, answer=answer)))
        except RequestError as error:
            self._refuse(router, request_id, error)
        except Exception:
            logger.exception("Request %s could not be encoded.", request_id)
            self._refuse(router, request_id, RequestError("The worker could not run the request."))

    def _refuse(self, router: SocketWriter, request_id: str, error: RequestError) -> None:
        router.send(link.frame(self._update(request_id, error=error)))

    def _cancel(self, request_id: str) -> None:
        self._running[request_id].cancel()

    def _forget(self, request_id: str) -> None:
        self._owners.pop(request_id, None)
        del self._running[request_id]
        self.report()

    def _join(self, router: SocketWriter) -> None:
        router.send(link.frame(self._update()))
        self._routers.add(router)

    def report(self) -> None:
        self._reported_at = time.monotonic()
        data = link.frame(self._update())
        for router in self._routers:
            router.send(data)

    def _update(
        self,
        request_id: str | None = None,
        answer: Encoded | None = None,
        error: RequestError | None = None,
    ) -> EncoderUpdate:
        worker = self._worker
        recipe = worker.model.recipe
        status = EncoderStatus(
            worker.backend,
            recipe.reranks,
            recipe.max_tokens,
            worker.requests,
            worker.waiting_tokens,
            worker.version.id,
            recipe.task,
        )
        return EncoderUpdate(
            status, self._draining, request_id, answer, error, self._quarantine.current
        )
