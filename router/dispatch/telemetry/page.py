"""Renders `GET /metrics`, one Prometheus page for the whole server.

Workers push their figures with their reports, so a page never waits for a worker. Each router's
counters keep a `router` label. If they were summed, a router that missed one scrape would look like
a counter reset.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ....workers.common.protocol.events import BUILT_IN_TIERS, TierStats
from ..connection import GeneratorConnection
from .vllm_metrics import under_vllm_names

_LABELS = ["model", "worker"]
_BATCH_SIZES = [2**power for power in range(11)]
# Each metric's name, with its attribute on a worker's connection and its help text.
_GAUGES = {
    "requests_running": ("load.running", "Requests in the worker's batch."),
    "requests_waiting": ("load.waiting", "Requests in the worker's queue."),
    "prefill_tokens_pending": ("load.prefill_tokens", "Uncached prompt tokens still to compute."),
    "kv_blocks_used": ("load.blocks_used", "KV blocks that requests hold, not those only cached."),
    "kv_blocks_capacity": ("load.blocks_total", "KV blocks in the worker's pool."),
}
_COUNTERS = {
    "draft_tokens": ("stats.drafts", "Draft tokens verified."),
    "draft_tokens_accepted": ("stats.accepted_drafts", "Draft tokens accepted."),
    "preemptions": ("stats.preemptions", "Requests set back for lack of KV blocks."),
    "kv_evictions": ("stats.evictions", "Cached KV blocks given up for new ones."),
    "busy_seconds": ("stats.busy_s", "Time that the engine spent in steps."),
}
_DRAFTER_COUNTERS = {
    "drafter_tokens": ("verified", "Draft tokens verified, by drafter and position in a step."),
    "drafter_tokens_accepted": ("accepted", "Draft tokens accepted, by drafter and position."),
}

_TIER_GAUGES = {
    "bytes_used": ("bytes_held", "KV that the tier holds."),
    "bytes_capacity": ("bytes_total", "The most that the tier may hold."),
}
_TIER_COUNTERS = {
    "loads": ("loads", "Loads of a prefix from the tier."),
    "hit_tokens": ("hit_tokens", "Tokens that were loaded from the tier rather than computed."),
    "loaded_bytes": ("loaded_bytes", "KV that was loaded from the tier."),
    "load_seconds": ("load_s", "Time that those loads took."),
    "stored_bytes": ("stored_bytes", "KV that was written to the tier, or sent to peers."),
    "evictions": ("evictions", "Entries given up for new ones."),
    "failures": ("failures", "Reads and writes that failed, were corrupt or timed out."),
}


class MetricsPage(Collector):
    """One scrape, made from each model's workers and from each router's own metrics."""

    def __init__(
        self,
        fleets: Mapping[str, Sequence[GeneratorConnection]],
        routers: Mapping[str, Sequence[Metric]],
        vllm_names: bool = False,
        models: Collection[str] | None = None,
    ) -> None:
        """The page leaves out the series of any model that is not among `models`, if given."""
        self._models = models
        self._vllm_names = vllm_names
        self._fleets = {name: fleet for name, fleet in fleets.items() if self._shows(name)}
        self._routers = routers

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterable[Metric]:
        ours = list(self._families())
        if self._vllm_names:
            return [*ours, *under_vllm_names(ours, self._fleets)]
        return ours

    def _shows(self, model: str | None) -> bool:
        return model is None or self._models is None or model in self._models

    def _families(self) -> Iterable[Metric]:
        yield from self._router_series()
        ready = GaugeMetricFamily(
            "prefixserve_workers_ready", "Workers that take traffic.", labels=["model"]
        )
        for model, fleet in self._fleets.items():
            serving = [worker for worker in fleet if not (worker.draining or worker.prefills_only)]
            ready.add_metric([model], len(serving))
        yield ready
        for kind, series in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (path, text) in series.items():
                family = kind(f"prefixserve_{name}", text, labels=_LABELS)
                for labels, worker in self._workers():
                    family.add_metric(labels, attrgetter(path)(worker))
                yield family
        yield self._batch_sizes()
        yield from self._drafters()
        yield from self._tiers()

    def _workers(self) -> Iterator[tuple[list[str], GeneratorConnection]]:
        for model, fleet in self._fleets.items():
            for worker in fleet:
                yield [model, worker.id], worker

    def _router_series(self) -> Iterable[Metric]:
        """Merge the routers' metrics into one family for each name, with a `router` label."""
        merged: dict[str, Metric] = {}
        for router, families in self._routers.items():
            for family in families:
                blank = Metric(family.name, family.documentation, family.type)
                merged.setdefault(family.name, blank).samples += [
                    sample._replace(labels=sample.labels | {"router": router})
                    for sample in family.samples
                    if not sample.name.endswith("_created")
                    and self._shows(sample.labels.get("model"))
                ]
        return merged.values()

    def _drafters(self) -> Iterable[Metric]:
        """Yield each drafter's counts, for the positions that its drafts have reached."""
        for name, (field, text) in _DRAFTER_COUNTERS.items():
            names = [*_LABELS, "drafter", "position"]
            family = CounterMetricFamily(f"prefixserve_{name}", text, labels=names)
            for labels, worker in self._workers():
                for drafter, stats in worker.stats.drafters.items():
                    for position, count in enumerate(getattr(stats, field)):
                        family.add_metric([*labels, drafter, str(position)], count)
            yield family

    def _tiers(self) -> Iterable[Metric]:
        """Yield the metrics of every tier that a worker reports.

        A built-in tier that a worker lacks has zeros, so that its series exist from start-up.
        """
        zeros = dict.fromkeys(BUILT_IN_TIERS, TierStats())
        kinds = (GaugeMetricFamily, _TIER_GAUGES), (CounterMetricFamily, _TIER_COUNTERS)
        for kind, series in kinds:
            for name, (field, text) in series.items():
                family = kind(f"prefixserve_kv_tier_{name}", text, labels=[*_LABELS, "tier"])
                for labels, worker in self._workers():
                    for tier, stats in {**zeros, **worker.stats.tiers}.items():
                        family.add_metric([*labels, tier], getattr(stats, field))
                yield family

    def _batch_sizes(self) -> Metric:
        family = HistogramMetricFamily(
            "prefixserve_batch_size", "Sequences in one step.", labels=_LABELS
        )
        for labels, worker in self._workers():
            stats = worker.stats
            counts = accumulate(stats.batch_sizes.get(size, 0) for size in _BATCH_SIZES)
            buckets = [(f"{size}.0", n) for size, n in zip(_BATCH_SIZES, counts, strict=True)]
            family.add_metric(labels, [*buckets, ("+Inf", stats.steps)], stats.sequences)
        return family
