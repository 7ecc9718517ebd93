"""The Serve deployments that run one model's workers."""

import re
from typing import Any

from ray import serve
from ray.serve import Application

from ..configs.settings import ModelSettings, Settings
from ..router.table.platform import Served
from ..workers.serving.replica import EncoderReplica, WorkerReplica
from .autoscaling.serve_policy import autoscaling_config

# Serve's queues must never fill: our own admission answers in OpenAI's error format.
UNBOUNDED = 100_000
START_ATTEMPTS = 3  # for each replica; this is Serve's own limit
STOP_MARGIN_S = 5
HEALTH_PERIOD_S = 2
MAX_HEALTH_TIMEOUT_S = 10

_NEXT_TO_NOTHING = {"memory": 1.0}  # Ray refuses an empty bundle
_REPLICA_ENVIRONMENT = {
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_worker_niceness": "0",  # at Ray's default, 15, any other busy process starves a replica
}


def deployment_names(model: Served, position: int) -> list[str]:
    """Return the names of a model's deployments. That of any prefill workers is the second."""
    kinds = ["encoder"]
    if isinstance(model, ModelSettings):
        kinds = ["worker", "prefill"] if model.prefill_workers else ["worker"]
    return [_name(kind, position, model.name) for kind in kinds]


def workers(
    model: Served,
    name: str,
    settings: Settings,
    environment: dict[str, Any],
    policy: dict[str, Any],
) -> Application:
    """Return one of a model's deployments. `policy` has the arguments of its `FollowTable`."""
    stall_s = settings.failover.stall_timeout_s
    deployment = serve.deployment(
        WorkerReplica if isinstance(model, ModelSettings) else EncoderReplica,
        name=name,
        ray_actor_options=_actor_options(model, environment),
        autoscaling_config=_scaling(model, name.startswith("prefill"), policy),
        **(_placement_group(model) if isinstance(model, ModelSettings) else {}),
        **_health_checks(stall_s),
        **lifecycle(settings),
    )
    return deployment.bind(model, stall_s, settings.shutdown_grace_s)


def _name(kind: str, position: int, model: str) -> str:
    """Return a deployment's name, such as `worker-0-Qwen3-0.6B`."""
    return "-".join([kind, str(position), *re.findall(r"[\w.]+", model.rstrip("/").split("/")[-1])])


def _scaling(model: Served, prefills_only: bool, policy: dict[str, Any]) -> dict[str, Any]:
    """Return the autoscaling config, which lets the model table take the workers to zero."""
    least = (
        model.prefill_workers
        if isinstance(model, ModelSettings) and prefills_only
        else model.workers
    )
    starts_awake = policy["application"] is None and not model.on_demand
    scaling = model.autoscaling if isinstance(model, ModelSettings) and not prefills_only else None
    return autoscaling_config(least, starts_awake, scaling, policy)


def _placement_group(model: ModelSettings) -> dict[str, Any]:
    """Return the options for a placement group with one bundle for each rank.

    The ranks go on as few nodes as possible, and either all start or none does.
    """
    if model.ranks == 1:
        return {}
    wanted = {"CPU": model.cpus_per_worker, "GPU": model.gpus_per_worker}
    bundle = {name: amount for name, amount in wanted.items() if amount} or _NEXT_TO_NOTHING
    return {
        "placement_group_bundles": [bundle] * model.ranks,
        "placement_group_strategy": "PACK",
    }


def _actor_options(model: Served, environment: dict[str, Any]) -> dict[str, Any]:
    options = {
        "num_cpus": (model.cpus_per_worker or 0) if isinstance(model, ModelSettings) else 0,
        "runtime_env": runtime_env(environment, {"OMP_NUM_THREADS": str(model.threads)}),
    }
    if model.gpus_per_worker:
        options["num_gpus"] = model.gpus_per_worker
    return options


def runtime_env(environment: dict[str, Any], variables: dict[str, str]) -> dict[str, Any]:
    """Add `variables` to the application's runtime environment.

    Serve would let a deployment's environment replace the application's, so the two are merged
    here.
    """
    merged = _REPLICA_ENVIRONMENT | variables | environment.get("env_vars", {})
    return environment | {"env_vars": merged}


def _health_checks(stall_s: float) -> dict[str, Any]:
    """Return the health check options. Serve replaces a replica that fails three in a row."""
    return {
        "health_check_period_s": HEALTH_PERIOD_S,
        "health_check_timeout_s": min(stall_s, MAX_HEALTH_TIMEOUT_S),
    }


def lifecycle(settings: Settings) -> dict[str, Any]:
    return {
        "max_ongoing_requests": UNBOUNDED,
        # All replicas would share this count. Without it, Serve allows each its own attempts.
        "max_constructor_retry_count": UNBOUNDED,
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": settings.shutdown_grace_s + STOP_MARGIN_S,
    }
