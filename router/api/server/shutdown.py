"""Ends requests that outlast the shutdown grace period with an error, while still connected."""

import asyncio
from collections.abc import Callable

from ....workers.common.protocol.errors import RequestError, Unavailable

# The time for those errors to reach their clients. Serve kills the replica a little later.
ERROR_DELIVERY_S = 2

_POLL_S = 0.05


async def end_requests_after(grace_s: float, end_all: Callable[[RequestError], None]) -> None:
    """Wait for `grace_s`, then keep ending all requests until this task is cancelled.

    One pass would miss a request that is still being prepared.
    """
    await asyncio.sleep(grace_s)
    while True:
        end_all(Unavailable("The server is shutting down, and this request did not end in time."))
        await asyncio.sleep(_POLL_S)
