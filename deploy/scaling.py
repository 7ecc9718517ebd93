"""The autoscaling policy of every model's workers. It runs in Serve's controller."""

from ray.serve.config import AutoscalingContext

from ..router.cluster import SharedStore
from ..router.table import store
from ..router.table.entries import UnreadableTable

_NO_DELAYS = {"upscale_delay_s": 0, "downscale_delay_s": 0, "downscale_to_zero_delay_s": 0}


class FollowTable:
    """Gives a model no workers while the table has it asleep, and otherwise `least` or more.

    Above `least` it follows the requests that the workers report. Serve's own policy counts handle
    calls, and generation makes none.
    """

    def __init__(self, application: str | None, build: str, entry_id: str, least: int) -> None:
        """`application` is that of the routers, or None if the deployment is in it too."""
        self._application = application
        self._table: store.TableStore | None = None
        self._build = build
        self._entry_id = entry_id
        self._least = least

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
            return max(self._least, self._for_requests(context)), {}
        context.config = config.model_copy(update=_NO_DELAYS)  # the delays are meant for load
        return wanted, {}

    def _for_requests(self, context: AutoscalingContext) -> float:
        counts = (context.aggregated_metrics or {}).get("requests")
        if not counts or not context.config:
            return context.target_num_replicas
        return sum(counts.values()) / context.config.get_target_ongoing_requests()
