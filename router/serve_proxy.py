"""What a router needs to run behind Serve's proxy, read from Serve's private state."""

import asyncio

import ray
from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY

from . import cluster
from .api.server.origins import Ingress

_POLL_S = 0.2


def ingress() -> Ingress:
    """Describe how requests reach this router through the proxy.

    Serve's HAProxy sends no X-Forwarded-For, so behind it every client looks like the proxy itself.
    """
    options, _ = cluster.http_options()
    return Ingress(options.host if options else None, hides_clients=RAY_SERVE_ENABLE_HA_PROXY)


async def told_to_stop() -> None:
    """Return when Serve begins to drain this replica.

    The destructor is too late for that. Serve calls it only after the proxy's requests have ended,
    and kills a replica whose requests go on for too long.
    """
    worker = ray._private.worker.global_worker
    replica = worker.actors[worker.actor_id]._replica_impl
    while not replica._shutting_down:
        await asyncio.sleep(_POLL_S)
