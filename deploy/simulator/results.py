"""Runs one replay and sums it up in figures."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .bounds import capacity_speed, floor_ttft_s, pooled_hit_rate
from .replay import Replay, Scenario
from .trace import Trace


class Goal(NamedTuple):
    """Limits on the time to the first token and per later token. A request must meet both."""

    ttft_s: float = 2.0
    tpot_s: float = 0.1


@dataclass(frozen=True, slots=True)
class ReplayResult:
    """One replay's figures, as keys of the JSON report. Times are None if nothing was served."""

    policy: str
    workers: int
    routers: int
    prefill_workers: int
    cache_tokens: int
    host_cache_tokens: int
    disk_cache_tokens: int
    link_gb_per_s: float
    speed: float
    # `speed` as a fraction of round robin's capacity, or None if all requests arrive at once.
    load: float | None
    requests: int
    refused: int
    preemptions: int
    hit_rate: float
    pooled_hit_rate: float
    loaded: dict[str, float]  # the fraction of the prompts' tokens that each tier supplied
    split_prefills: int
    ttft_floor_s: float
    ttft_mean_s: float | None
    ttft_p50_s: float | None
    ttft_p90_s: float | None
    ttft_p99_s: float | None
    tpot_mean_s: float | None
    tpot_p99_s: float | None  # of the requests' means
    token_gap_p99_s: float | None  # of all the gaps between two tokens
    imbalance: float  # how far the busiest worker's work is above the mean
    within_goal: float
    worker_hours: float  # of all workers, from when each is asked for until it has drained
    # `workers` is the least number if the fleet is autoscaled, and this is the most that ran.
    peak_workers: int
    scaling: str | None  # the rule by which it is autoscaled, in words


def measure(trace: Trace, scenario: Scenario, goal: Goal) -> ReplayResult:
    """Replay a trace in a scenario, and return the figures."""
    replay = Replay(trace, scenario)
    served = replay.served
    workers = replay.workers.values()
    ttfts_s = [request.ttft_s for request in served]
    tpots_s = [request.tpot_s for request in served if request.arrival.output_tokens > 1]
    p50, p90, p99 = np.percentile(ttfts_s, [50, 90, 99]).tolist() if served else [None] * 3
    prompt_tokens = sum(request.arrival.prompt_tokens for request in served)
    generators = [worker for worker in workers if worker.id not in replay.prefillers]
    loads = [worker.work_s / (replay.paid_s(worker) or 1) for worker in generators]
    profile = scenario.profile
    peak_workers = replay.autoscaler.peak_workers if replay.autoscaler else scenario.workers
    fleet = peak_workers + scenario.prefill_workers
    capacity = capacity_speed(trace, profile, fleet)
    loaded: Counter[str] = Counter()
    for worker in workers:
        loaded.update(
            {tier: stats.hit_tokens for tier, stats in worker.scheduler.tiers.stats.items()}
        )
    met = sum(request.ttft_s <= goal.ttft_s and request.tpot_s <= goal.tpot_s for request in served)
    return ReplayResult(
        policy=scenario.policy,
        workers=scenario.workers,
        routers=scenario.routers,
        prefill_workers=scenario.prefill_workers,
        cache_tokens=profile.cache_tokens,
        host_cache_tokens=profile.host_cache_tokens,
        disk_cache_tokens=profile.disk_cache_tokens,
        link_gb_per_s=profile.link_gb_per_s,
        speed=scenario.speed,
        load=round(scenario.speed / capacity, 6) if capacity else None,
        requests=len(trace.arrivals),
        refused=replay.refused,
        preemptions=sum(worker.scheduler.preemptions for worker in workers),
        hit_rate=sum(request.cached_tokens for request in served) / max(1, prompt_tokens),
        pooled_hit_rate=pooled_hit_rate(trace, profile, fleet),
        loaded={tier: tokens / max(1, prompt_tokens) for tier, tokens in loaded.items()},
        split_prefills=sum(request.was_split for request in served),
        ttft_floor_s=floor_ttft_s(trace, profile),
        ttft_mean_s=_mean(ttfts_s),
        ttft_p50_s=p50,
        ttft_p90_s=p90,
        ttft_p99_s=p99,
        tpot_mean_s=_mean(tpots_s),
        tpot_p99_s=float(np.percentile(tpots_s, 99)) if tpots_s else None,
        token_gap_p99_s=_p99([gaps for worker in workers for gaps in worker.token_gaps]),
        imbalance=max(loads) * len(loads) / sum(loads) - 1 if any(loads) else 0.0,
        within_goal=met / len(trace.arrivals),
        worker_hours=replay.worker_hours,
        peak_workers=peak_workers,
        scaling=scenario.scaling.describe() if scenario.scaling else None,
    )


def _p99(counted: list[tuple[float, int]]) -> float | None:
    """Return the 99th percentile of values that are given as (value, count) pairs."""
    if not counted:
        return None
    values, counts = np.array(sorted(counted)).T
    return float(values[np.searchsorted(counts.cumsum(), 0.99 * counts.sum())])


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None
