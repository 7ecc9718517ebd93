"""The Serve application: a deployment of workers for each model, and the routers in front."""

import logging
from typing import Any

from ray import serve
from ray.serve import Application

from ..configs.keys import parse
from ..configs.settings import Settings
from ..router import cluster
from ..router.replica import RouterReplica
from .deployments import lifecycle, runtime_env
from .platform import ServePlatform

logger = logging.getLogger(__name__)

# These make a router's code and Serve's own run on one event loop.
_ONE_LOOP = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}


def build(args: dict[str, Any]) -> Application:
    """Build the application from the `args` of a Serve config. This is its `import_path`."""
    platform = ServePlatform(parse(Settings, args))
    settings = platform.settings
    http, proxied = cluster.http_options()
    if warning := settings.api.access.exposure_warning(http.host if http else None):
        logger.warning("%s", warning)
    deployments = platform.configured_deployments()
    router = serve.deployment(
        serve.ingress()(RouterReplica),
        name="router",
        num_replicas=settings.routers,
        max_surge_percent=100,  # a deploy stops no router before its successor listens
        ray_actor_options={
            "num_cpus": 0,
            "resources": {} if proxied else cluster.HEAD_NODE,  # where clients expect the port
            "runtime_env": runtime_env(platform.environment, _ONE_LOOP),
        },
        **lifecycle(settings),
    )
    return router.bind(settings, platform, deployments, None if proxied else http)
