"""The autoscaling policy of every model's workers. It runs in Serve's controller."""

import time
from typing import Any

from ray.serve.config import AutoscalingContext

from ...configs.settings import AutoscalingSettings
from ...router.cluster import SharedStore
from ...router.table import store
from ...router.table.entries import UnreadableTable
from ...workers.common.protocol.scaling import ScalingStats
from .leaving import prefer_cheapest
from .scaler import SAMPLE_S, Scaler


def autoscaling_config(
    least: int, starts_awake: bool, scaling: AutoscalingSettings | None, policy: dict[str, Any]
) -> dict[str, Any]:
    """Return Serve's config for a deployment. `policy` says where `FollowTable` finds the model."""
    arguments = policy | {"least": least, "scaling": scaling and scaling.model_dump()}
    config = {
        "min_replicas": 0,
        "initial_replicas": least if starts_awake else 0,
        "max_replicas": scaling.max_workers if scaling else least,
        "policy": {"policy_function": FollowTable, "policy_kwargs": arguments},
        # The scaler has delays of its own, and a change of the table needs none.
        "upscale_delay_s": 0,
        "downscale_delay_s": 0,
        "downscale_to_zero_delay_s": 0,
    }
    if scaling:
        config |= {"metrics_interval_s": SAMPLE_S, "look_back_period_s": 2 * SAMPLE_S}
    return config


class FollowTable:
    """Gives a model no workers while the table has it asleep, and otherwise `least` or more.

    Above `least` a `Scaler` decides, from the figures that the workers report. Serve's own policy
    counts handle calls, and generation makes none.
    """

    def __init__(
        self,
        application: str | None,
        build: str,
        entry_id: str,
        least: int,
        scaling: dict[str, Any] | None,
    ) -> None:
        """`application` is that of the routers, or None if the deployment is in it too."""
        self._application = application
        self._table: store.TableStore | None = None
        self._build = build
        self._entry_id = entry_id
        self._least = least
        self._scaler: Scaler[Any] | None = None
        if scaling:
            self._scaler = Scaler(AutoscalingSettings(**scaling), least)

    def __call__(self, context: AutoscalingContext) -> tuple[float, dict]:
        if self._table is None:
            routers = self._application or context.app_name
            self._table = store.TableStore(SharedStore(store.NAME, routers))
        config = context.config
        assert config
        try:
            table = self._table.read()
        except UnreadableTable:
            return context.target_num_replicas, {}
        if self._application is None and table.build != self._build:
            # No router of this deploy has started yet.
            wanted = max(context.target_num_replicas, config.initial_replicas or 0)
        elif not ((entry := table.get(self._entry_id)) and entry.has_workers):
            wanted = 0
        elif context.target_num_replicas < self._least:
            wanted = self._least
        else:
            wanted = self._for_load(context)
        return wanted, {}

    def _for_load(self, context: AutoscalingContext) -> int:
        target = context.target_num_replicas
        if self._scaler is None:
            return target
        series = context.raw_metrics or {}
        stats = {
            replica: ScalingStats(
                *(series[name][replica][-1].value for name in ScalingStats._fields)
            )
            for replica, samples in series.get("requests", {}).items()
            if samples
        }
        wanted = self._scaler.decide(time.monotonic(), target, stats)
        if wanted < target:
            prefer_cheapest(context.deployment_id, self._scaler.loss_costs)
        return wanted
