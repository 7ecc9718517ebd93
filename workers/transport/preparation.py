"""Getting a request ready for the engine, without holding up the event loop."""

import asyncio
import logging

from ..engine.loop import EngineLoop
from ..engine.search.base import Search
from ..protocol.errors import RequestError
from ..protocol.requests import Request

logger = logging.getLogger(__name__)

LONG_PROMPT_TOKENS = 2048


async def prepare(loop: EngineLoop, request: Request) -> Search:
    """Whatever goes wrong is raised as a `RequestError`."""
    extras = (request.grammar, request.adapter, request.media, request.prediction, request.resume)
    try:
        if any(extras) or len(request.prompt) > LONG_PROMPT_TOKENS:
            return await asyncio.to_thread(loop.prepare, request)
        return loop.prepare(request)
    except RequestError:
        raise
    except Exception as error:
        logger.exception("Request %s could not be prepared.", request.id)
        raise RequestError("The worker could not start the request.") from error
