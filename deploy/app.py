"""The Serve application: a deployment of workers for each model, and the routers in front."""

import logging
import re
from typing import Any

import ray
from ray import serve
from ray.serve import Application
from ray.serve.config import AutoscalingContext

from ..configs.encoder import EncoderSettings
from ..configs.keys import parse
from ..configs.settings import ModelSettings, Settings
from ..router import cluster
from ..router.replica import RouterReplica
from ..workers.serving.replica import EncoderReplica, WorkerReplica
from .placement import Hardware, place
from .revisions import pin

logger = logging.getLogger(__name__)

# Serve's queues must never fill: our own admission answers in OpenAI's error format.
UNBOUNDED = 100_000
START_ATTEMPTS = 3
STOP_MARGIN_S = 5
HEALTH_PERIOD_S = 2
MAX_HEALTH_TIMEOUT_S = 10

_NEXT_TO_NOTHING = {"memory": 1.0}  # Ray refuses an empty bundle
_REPLICA_ENVIRONMENT = {
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_worker_niceness": "0",  # at Ray's default, 15, any other busy process starves a replica
}
# These make a router's code and Serve's own run on one event loop.
_ONE_LOOP = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
}


def build(args: dict[str, Any]) -> Application:
    """Build the application from the `args` of a Serve config. This is its `import_path`."""
    settings = pin(place(parse(Settings, args), Hardware.of_cluster()))
    workers = [_workers(model, settings, n) for n, model in enumerate(settings.models)]
    prefillers = {
        model.name: _workers(model, settings, n, prefills_only=True)
        for n, model in enumerate(settings.models)
        if model.prefill_workers
    }
    encoders = [_encoders(each, settings, n) for n, each in enumerate(settings.encoders)]
    http, proxied = cluster.http_options()
    if warning := settings.api.access.exposure_warning(http.host if http else None):
        logger.warning("%s", warning)
    deployment = serve.deployment(
        serve.ingress()(RouterReplica),
        name="router",
        num_replicas=settings.routers,
        ray_actor_options={
            "num_cpus": 0,
            "resources": {} if proxied else cluster.HEAD_NODE,  # where clients expect the port
            "runtime_env": _runtime_env(_ONE_LOOP),
        },
        **_lifecycle(settings),
    )
    return deployment.bind(settings, workers, prefillers, encoders, None if proxied else http)


def scale_by_requests(context: AutoscalingContext) -> tuple[float, dict]:
    """Autoscale a model by the requests that its workers report.

    Serve's own policy counts handle calls, and generation makes none.
    """
    counts = (context.aggregated_metrics or {}).get("requests")
    if not counts or not context.config:
        return context.target_num_replicas, {}
    return max(1, sum(counts.values()) / context.config.target_ongoing_requests), {}


def stay_awake(context: AutoscalingContext) -> tuple[float, dict]:
    """Scale an on-demand encoder to all its workers at its first call, and keep them."""
    wanted = context.target_num_replicas or context.total_num_requests
    return (context.config.max_replicas if wanted and context.config else 0), {}


def _workers(
    model: ModelSettings, settings: Settings, position: int, prefills_only: bool = False
) -> Application:
    """Return the deployment of one model's workers, or of its prefill workers."""
    stall_s = settings.failover.stall_timeout_s
    deployment = serve.deployment(
        WorkerReplica,
        name=_name("prefill" if prefills_only else "worker", position, model.name),
        ray_actor_options=_actor_options(model, model.cpus_per_worker or 0),
        **({"num_replicas": model.prefill_workers} if prefills_only else _size(model)),
        **_placement_group(model),
        **_health_checks(stall_s),
        **_lifecycle(settings),
    )
    return deployment.bind(model, stall_s, settings.shutdown_grace_s)


def _encoders(encoder: EncoderSettings, settings: Settings, position: int) -> Application:
    stall_s = settings.failover.stall_timeout_s
    deployment = serve.deployment(
        EncoderReplica,
        name=_name("encoder", position, encoder.name),
        **(_on_demand(encoder) if encoder.on_demand else {"num_replicas": encoder.workers}),
        ray_actor_options=_actor_options(encoder, 0),
        **_health_checks(stall_s),
        **_lifecycle(settings),
    )
    return deployment.bind(encoder, stall_s, settings.shutdown_grace_s)


def _on_demand(encoder: EncoderSettings) -> dict[str, Any]:
    """Return options with which an encoder's workers start at a router's first call, and stay."""
    scaling = {"min_replicas": 0, "max_replicas": encoder.workers, "downscale_delay_s": 1e9}
    return {
        "autoscaling_config": scaling | {"policy": {"policy_function": f"{__name__}:stay_awake"}}
    }


def _name(kind: str, position: int, model: str) -> str:
    """Return a deployment's name, such as `worker-0-Qwen3-0.6B`."""
    return "-".join([kind, str(position), *re.findall(r"[\w.]+", model.rstrip("/").split("/")[-1])])


def _size(model: ModelSettings) -> dict[str, Any]:
    """Return the options for a fixed or an autoscaled number of workers."""
    if not (scaling := model.autoscaling):
        return {"num_replicas": model.workers}
    window_s = max(1.0, min(10.0, scaling.upscale_delay_s))
    return {
        "autoscaling_config": {
            "min_replicas": model.workers,
            "max_replicas": scaling.max_workers,
            "target_ongoing_requests": scaling.target_requests,
            "upscale_delay_s": scaling.upscale_delay_s,
            "downscale_delay_s": scaling.downscale_delay_s,
            "look_back_period_s": window_s,
            "metrics_interval_s": window_s / 2,
            "policy": {"policy_function": f"{__name__}:scale_by_requests"},
        }
    }


def _placement_group(model: ModelSettings) -> dict[str, Any]:
    """Return the options for a placement group with one bundle for each rank.

    The ranks go on as few nodes as possible, and either all start or none does.
    """
    if model.tensor_parallel_size == 1:
        return {}
    wanted = {"CPU": model.cpus_per_worker, "GPU": model.gpus_per_worker}
    bundle = {name: amount for name, amount in wanted.items() if amount} or _NEXT_TO_NOTHING
    return {
        "placement_group_bundles": [bundle] * model.tensor_parallel_size,
        "placement_group_strategy": "PACK",
    }


def _actor_options(model: ModelSettings | EncoderSettings, cpus: float) -> dict[str, Any]:
    runtime_env = _runtime_env({"OMP_NUM_THREADS": str(model.threads)})
    options = {"num_cpus": cpus, "runtime_env": runtime_env}
    if model.gpus_per_worker:
        options["num_gpus"] = model.gpus_per_worker
    return options


def _runtime_env(variables: dict[str, str]) -> dict[str, Any]:
    """Add `variables` to the application's runtime environment.

    Serve would let a deployment's environment replace the application's, so the two are merged
    here.
    """
    given = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    return given | {"env_vars": _REPLICA_ENVIRONMENT | variables | given.get("env_vars", {})}


def _health_checks(stall_s: float) -> dict[str, Any]:
    """Return the health check options. Serve replaces a replica that fails three in a row."""
    return {
        "health_check_period_s": HEALTH_PERIOD_S,
        "health_check_timeout_s": min(stall_s, MAX_HEALTH_TIMEOUT_S),
    }


def _lifecycle(settings: Settings) -> dict[str, Any]:
    return {
        "max_ongoing_requests": UNBOUNDED,
        "max_constructor_retry_count": START_ATTEMPTS,
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": settings.shutdown_grace_s + STOP_MARGIN_S,
    }
