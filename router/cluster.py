"""The project's calls into Ray and Ray Serve, most of which go beyond their stable interfaces."""

import asyncio
import math
import time
from collections.abc import Callable
from hashlib import sha256
from typing import Any

import ray
from ray import serve
from ray.experimental import internal_kv
from ray.serve import Application
from ray.serve.config import HTTPOptions, ProxyLocation
from ray.serve.context import _get_global_client
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ServeDeploySchema
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..workers.common.protocol.messages import Handshake

ASK_TIMEOUT_S = 1.0
NODE_TASK_TIMEOUT_S = 60.0
HEAD_NODE = {"node:__internal_head__": 0.001}  # the resource that pins a replica to the head node


class SharedStore:
    """A table in Ray's control store, which outlives every replica of this application."""

    def __init__(self, table: str, application: str | None = None) -> None:
        """Open a table of `application`, which by default is this replica's."""
        name = f"{application or serve.get_replica_context().app_name}/{table}".encode()
        self._namespace = f"prefixserve-{sha256(name).hexdigest()}"

    def get(self, name: str) -> bytes | None:
        return internal_kv._internal_kv_get(name.encode(), namespace=self._namespace)

    def put(self, name: str, value: bytes, replace: bool) -> bool:
        """Store a value, and return whether it was stored. Only `replace` overwrites a value."""
        existed = internal_kv._internal_kv_put(
            name.encode(), value, replace, namespace=self._namespace
        )
        return replace or not existed

    def delete(self, name: str) -> bool:
        """Delete a value, and return whether there was one."""
        return internal_kv._internal_kv_del(name.encode(), namespace=self._namespace) > 0

    def names(self) -> list[str]:
        return [
            name.decode() for name in internal_kv._internal_kv_list(b"", namespace=self._namespace)
        ]


async def ask_all(handle: DeploymentHandle, method: str, *arguments: object) -> list[Any]:
    """Call a method on every replica of a deployment, and return the answers that come in time.

    A replica that raises or hangs is left out.
    """
    try:
        # The public way to wait returns nothing at all if a single replica hangs.
        async with asyncio.timeout(ASK_TIMEOUT_S):
            calls = await handle.broadcast(method, *arguments)._fetch_replica_results_async()
    except (TimeoutError, DeploymentUnavailableError):
        return []
    waits = [asyncio.wait_for(call.get_async(), ASK_TIMEOUT_S) for call in calls]
    answers = await asyncio.gather(*waits, return_exceptions=True)
    return [answer for answer in answers if not isinstance(answer, BaseException)]


async def handshakes(handle: DeploymentHandle, served_name: str | None = None) -> list[Handshake]:
    """Return how to link to each of a deployment's workers, or to those of one served name."""
    return [each for each in await ask_all(handle, "make_handshake", served_name) if each]


async def ask_peers(method: str, *arguments: object) -> list[Any]:
    """Call a method on every replica of this replica's own deployment, this one included."""
    peers = serve.get_deployment_handle(serve.get_replica_context().deployment)
    return await ask_all(peers, method, *arguments)


def applications() -> dict[str, Any]:
    """Return Serve's details of every application, with its deployments and their replicas."""
    client = _get_global_client()
    assert client
    return client.get_serve_details()["applications"]


async def step_controller() -> None:
    """Have Serve's controller run its loop once now, between two of its own runs."""
    client = _get_global_client()
    assert client
    await client._controller.run_control_loop_step.remote(time.time(), math.inf, 0)


def future_handle(application: str, deployment: str) -> DeploymentHandle:
    """Return a handle to a deployment that need not exist yet."""
    return serve.get_deployment_handle(deployment, application, _check_exists=False)


def run_beside(name: str, application: Application) -> None:
    """Deploy another application, which has no HTTP route and logs as this replica does."""
    logging_config = serve.get_replica_context()._deployment_config.logging_config
    target = serve.RunTarget(application, name, route_prefix=None, logging_config=logging_config)
    serve.run_many(
        [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )


def delete_application(name: str) -> None:
    """Ask Serve to delete an application, without waiting."""
    serve.delete(name, _blocking=False)


def run_on_every_node(function: Callable[..., None], *arguments: object) -> None:
    """Call a function on each node, in a process that then exits, and wait for all of them."""
    if not ray.is_initialized():  # local testing mode
        function(*arguments)
        return
    task = ray.remote(num_cpus=0, max_calls=1)(function)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes]
    calls = [task.options(scheduling_strategy=place).remote(*arguments) for place in places]
    ray.get(calls, timeout=NODE_TASK_TIMEOUT_S)


def start_failure(message: str) -> tuple[str, str]:
    """Read Serve's message about a replica that did not start.

    Returns the exception's type, or "" if there is none, and the exception's message.
    """
    last = message.strip().splitlines()[-1]
    kind, _, cause = last.partition(": ")
    return (kind, cause) if cause and " " not in kind else ("", last)


def own_rank() -> tuple[int, int]:
    """Return this replica's rank, and how many replicas its deployment has."""
    if not ray.is_initialized():  # local testing mode
        return 0, 1
    context = serve.get_replica_context()
    return context.rank.rank, context.world_size


def http_options() -> tuple[HTTPOptions | None, bool]:
    """Return the running Serve instance's HTTP options, and whether it has a proxy.

    If no instance is running, the options are None and a proxy is assumed.
    """
    client = ray.is_initialized() and _get_global_client(raise_if_no_controller_running=False)
    if not client:
        return None, True
    location = ray.get(client._controller.get_proxy_location.remote())
    return client.http_config, location != ProxyLocation.Disabled


def start(config: ServeDeploySchema) -> None:
    """Start Serve with a config's options. With `deploy`, this is what `serve run` does."""
    serve.start(
        proxy_location=config.proxy_location,
        http_options=config.http_options.model_dump(),
        logging_config=config.logging_config,
        controller_options=config.controller_options,
    )


def deploy(config: ServeDeploySchema) -> None:
    """Ask Serve to deploy a config's applications, without waiting for them."""
    client = _get_global_client()
    assert client
    client.deploy_apps(config, _blocking=False)


def shut_down(timeout_s: float) -> None:
    """Shut Serve down. Unlike `serve.shutdown`, this can wait for longer than 30 seconds."""
    if client := _get_global_client(raise_if_no_controller_running=False):
        _, proxied = http_options()
        if proxied:  # Serve's shutdown kills its proxies at once, so the routers drain before it
            deadline = time.monotonic() + timeout_s
            client.delete_all_apps(blocking=False)
            while serve.status().applications and time.monotonic() < deadline:
                time.sleep(0.1)
        client.shutdown(timeout_s)
