"""All that the project asks of Ray Serve beyond its stable interface."""

import asyncio
import re
import time
from hashlib import sha256
from typing import Any

import ray
from ray import serve
from ray.experimental import internal_kv
from ray.serve.config import HTTPOptions, ProxyLocation
from ray.serve.context import _get_global_client
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ServeDeploySchema

from ..workers.common.protocol.messages import Handshake

ASK_TIMEOUT_S = 1.0
HEAD_NODE = {"node:__internal_head__": 0.001}


class SharedStore:
    """A table in Ray's control store, which outlives every replica of this application."""

    def __init__(self, table: str) -> None:
        name = f"{serve.get_replica_context().app_name}/{table}".encode()
        self._space = f"prefixserve-{sha256(name).hexdigest()}"

    def get(self, name: str) -> bytes | None:
        return internal_kv._internal_kv_get(name.encode(), namespace=self._space)

    def put(self, name: str, value: bytes, replace: bool) -> bool:
        existed = internal_kv._internal_kv_put(name.encode(), value, replace, namespace=self._space)
        return replace or not existed

    def delete(self, name: str) -> bool:
        return internal_kv._internal_kv_del(name.encode(), namespace=self._space) > 0

    def names(self) -> list[str]:
        return [name.decode() for name in internal_kv._internal_kv_list(b"", namespace=self._space)]


async def ask_all(handle: DeploymentHandle, method: str, *arguments: object) -> list[Any]:
    """The answers of those replicas that give one in time."""
    return [
        each
        for each in await _broadcast(handle, method, *arguments)
        if not isinstance(each, BaseException)
    ]


async def handshakes(handle: DeploymentHandle) -> list[Handshake]:
    """Those of a deployment's workers. One of protocol 1 lacks the method, and so gives no id."""
    found = []
    for answer in await _broadcast(handle, "make_handshake"):
        if not isinstance(answer, BaseException):
            found.append(answer)
        elif isinstance(answer, RayServeException) and "that does not exist" in str(answer):
            process = re.findall(r"\b(?:pid|ip)=[\w.:]+", str(answer))  # only the text has them
            found.append((1, " ".join([handle.deployment_name, *process[:2]]), b""))
    return found


async def _broadcast(handle: DeploymentHandle, method: str, *arguments: object) -> list[Any]:
    """Each replica's answer or error."""
    try:
        # The public way to wait returns nothing at all if a single replica hangs.
        async with asyncio.timeout(ASK_TIMEOUT_S):
            calls = await handle.broadcast(method, *arguments)._fetch_replica_results_async()
    except (TimeoutError, DeploymentUnavailableError):
        return []
    answers = (asyncio.wait_for(call.get_async(), ASK_TIMEOUT_S) for call in calls)
    return await asyncio.gather(*answers, return_exceptions=True)


def own_rank() -> tuple[int, int]:
    """This replica's rank, and how many its deployment has."""
    if not ray.is_initialized():  # local testing mode
        return 0, 1
    context = serve.get_replica_context()
    return context.rank.rank, context.world_size


def http_options() -> tuple[HTTPOptions | None, bool]:
    """The options of the Serve instance that is running, if one is, and whether it has a proxy."""
    client = ray.is_initialized() and _get_global_client(raise_if_no_controller_running=False)
    if not client:
        return None, True
    location = ray.get(client._controller.get_proxy_location.remote())
    return client.http_config, location != ProxyLocation.Disabled


def start(config: ServeDeploySchema) -> None:
    """With `deploy`, this is what `serve run` does."""
    serve.start(
        proxy_location=config.proxy_location,
        http_options=config.http_options.model_dump(),
        logging_config=config.logging_config,
        controller_options=config.controller_options,
    )


def deploy(config: ServeDeploySchema) -> None:
    client = _get_global_client()
    assert client
    client.deploy_apps(config, _blocking=False)


def shut_down(timeout_s: float) -> None:
    """Unlike `serve.shutdown`, this can wait for longer than 30 seconds."""
    if client := _get_global_client(raise_if_no_controller_running=False):
        _, proxied = http_options()
        if proxied:  # Serve's shutdown kills its proxies at once, so the routers drain before it
            deadline = time.monotonic() + timeout_s
            client.delete_all_apps(blocking=False)
            while serve.status().applications and time.monotonic() < deadline:
                time.sleep(0.1)
        client.shutdown(timeout_s)
