"""Prepares a request for the engine without holding up the event loop."""

import logging

from ..common.executors import GRAMMAR_EXECUTOR, TEXT_EXECUTOR
from ..common.protocol.errors import RequestError
from ..common.protocol.requests import Request
from ..engine.loop import EngineLoop
from ..engine.sampling.request_state import RequestState

logger = logging.getLogger(__name__)

LONG_PROMPT_TOKENS = 2048


async def prepare(loop: EngineLoop, request: Request) -> RequestState:
    """Prepare a request, on one of its tenant's threads unless it is short and plain.

    Every failure is raised as a `RequestError`. Cancelling the call stops the work.
    """
    slow_parts = request.adapter, request.media, request.prediction, request.resume, request.bans
    try:
        if request.grammar:
            return await GRAMMAR_EXECUTOR.run(request.tenant.id, loop.prepare, request)
        if any(slow_parts) or request.n * len(request.prompt) > LONG_PROMPT_TOKENS:
            return await TEXT_EXECUTOR.run(request.tenant.id, loop.prepare, request)
        return loop.prepare(request)
    except RequestError:
        raise
    except Exception as error:
        logger.exception("Request %s could not be prepared.", request.id)
        raise RequestError("The worker could not start the request.") from error
