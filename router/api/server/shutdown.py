"""Ends the requests that outlast the shutdown grace with an error, before their connections go."""

import asyncio
from collections.abc import Callable

from ....workers.common.protocol.errors import RequestError, Unavailable

FAREWELL_S = 2  # for those errors to reach their clients; Serve kills the replica a little later

_POLL_S = 0.05


async def end_requests_after(grace_s: float, end_all: Callable[[RequestError], None]) -> None:
    """Runs until it is cancelled, since a request that is still being prepared arrives later."""
    await asyncio.sleep(grace_s)
    while True:
        end_all(Unavailable("The server is shutting down, and this request did not end in time."))
        await asyncio.sleep(_POLL_S)
