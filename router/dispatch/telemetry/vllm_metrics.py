"""Repeats the server's metrics under vLLM's main names, which gateways and autoscalers read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from ..connection import GeneratorConnection

# Each of vLLM's names, with ours for the same metric.
_RENAMED = {
    "e2e_request_latency_seconds": "request_duration_seconds",
    "generation_tokens": "generation_tokens",
    "num_preemptions": "preemptions",
    "prefix_cache_hits": "cached_tokens",
    "prefix_cache_queries": "prompt_tokens",
    "prompt_tokens": "prompt_tokens",
    "request_queue_time_seconds": "queue_wait_seconds",
    "request_success": "requests",
    "request_time_per_output_token_seconds": "time_per_output_token_seconds",
    "spec_decode_num_accepted_tokens": "draft_tokens_accepted",
    "spec_decode_num_draft_tokens": "draft_tokens",
    "time_to_first_token_seconds": "time_to_first_token_seconds",
}
_LABELS = {
    "model": "model_name",
    "router": "engine",
    "worker": "engine",
    "outcome": "finished_reason",
}
_FINISHES = {"stop": "stop", "length": "length", "cancelled": "abort", "error": "error"}


def under_vllm_names(
    ours: Sequence[Metric], fleets: Mapping[str, Sequence[GeneratorConnection]]
) -> Iterator[Metric]:
    """Yield vLLM's metrics, made from our metric families and from the workers' loads."""
    by_name = {family.name: family for family in ours}
    for name, our_name in _RENAMED.items():
        if family := by_name.get(f"prefixserve_{our_name}"):
            yield _renamed(family, f"vllm:{name}")
    yield from _gauges(fleets)


def _renamed(family: Metric, name: str) -> Metric:
    """Copy a metric family with vLLM's name and labels, leaving out outcomes that vLLM lacks."""
    renamed = Metric(name, family.documentation, family.type)
    for sample in family.samples:
        labels = {_LABELS.get(label, label): value for label, value in sample.labels.items()}
        if outcome := labels.get("finished_reason"):
            if outcome not in _FINISHES:
                continue
            labels["finished_reason"] = _FINISHES[outcome]
        renamed.add_sample(name + sample.name.removeprefix(family.name), labels, sample.value)
    return renamed


def _gauges(fleets: Mapping[str, Sequence[GeneratorConnection]]) -> Iterator[Metric]:
    """Yield one series for each model's whole fleet, since a gateway reads one per address."""
    values: dict[str, dict[str, float]] = defaultdict(dict)
    config = GaugeMetricFamily("vllm:cache_config_info", "The size of the fleet's cache.")
    for model, workers in fleets.items():
        blocks = sum(worker.load.blocks_total for worker in workers)
        used = sum(worker.load.blocks_used for worker in workers) / max(1, blocks)
        values["num_requests_running"][model] = sum(worker.load.running for worker in workers)
        values["num_requests_waiting"][model] = sum(worker.load.waiting for worker in workers)
        values["kv_cache_usage_perc"][model] = values["gpu_cache_usage_perc"][model] = used
        if workers:
            size = workers[0].address.worker_info.identity.block_size
            labels = {"model_name": model, "block_size": str(size), "num_gpu_blocks": str(blocks)}
            config.add_sample(config.name, labels | {"engine": "0"}, 1)
    for name, by_model in values.items():
        text = "Over all of the model's workers."
        family = GaugeMetricFamily(f"vllm:{name}", text, labels=["model_name", "engine"])
        for model, value in by_model.items():
            family.add_metric([model, "0"], value)
        yield family
    yield config
