"""Measures how fast each tier has lately been, and counts its loads."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...common.protocol.events import TierStats

_HALF_LIFE_S = 30.0
# In the averages, a tier's assumed throughput counts as a measurement of `_PRIOR_BYTES`, and its
# assumed latency as `_PRIOR_LATENCIES` of one measurement.
_PRIOR_BYTES = 8 << 20
_PRIOR_LATENCIES = 0.5


class Speed(NamedTuple):
    """How fast a tier or a link is."""

    latency_s: float
    bytes_per_s: float


class _FadingAverage:
    """A weighted average that fades back to its prior, so that a slow tier is tried again."""

    def __init__(self, prior: float, prior_weight: float, clock: Callable[[], float]) -> None:
        self._prior = prior
        self._prior_weight = prior_weight
        self._clock = clock
        self._total = 0.0
        self._weight = 0.0
        self._updated_s = clock()

    def add(self, total: float, weight: float) -> None:
        """Add a measurement whose value is `total / weight`."""
        decay = self._decay()
        self._updated_s = self._clock()
        self._total = decay * self._total + total
        self._weight = decay * self._weight + weight

    @property
    def value(self) -> float:
        decay = self._decay()
        total = decay * self._total + self._prior * self._prior_weight
        return total / (decay * self._weight + self._prior_weight)

    def _decay(self) -> float:
        return 0.5 ** ((self._clock() - self._updated_s) / _HALF_LIFE_S)


class TierMeter:
    """One tier's measured speed, and the counters that transfers from it add to."""

    def __init__(self, prior: Speed, clock: Callable[[], float]) -> None:
        self.loads = 0
        self.hit_tokens = 0
        self.loaded_bytes = 0
        self.failures = 0
        self.load_s = 0.0
        self._latency_s = _FadingAverage(prior.latency_s, _PRIOR_LATENCIES, clock)
        self._byte_s = _FadingAverage(1 / prior.bytes_per_s, _PRIOR_BYTES, clock)
        self._busy_until_s = clock()  # when the latest read ended

    def seconds(self, size: int) -> float:
        """Return how long a load of `size` bytes should take."""
        return self._latency_s.value + size * self._byte_s.value

    @property
    def latency_s(self) -> float:
        return self._latency_s.value

    @property
    def byte_s(self) -> float:
        return self._byte_s.value

    def observe_copy(self, size: int, seconds: float) -> None:
        """Record a copy to the device, for a tier whose loads consist only of that."""
        self._byte_s.add(seconds, size)

    def observe_read(self, size: int, asked_s: float, began_s: float, ended_s: float) -> None:
        """Record a read. Reads overlap, so each counts only for the time that it adds."""
        if asked_s >= self._busy_until_s:
            self._latency_s.add(max(0.0, began_s - asked_s), 1)
        self._byte_s.add(max(0.0, ended_s - max(began_s, self._busy_until_s)), size)
        self._busy_until_s = max(self._busy_until_s, ended_s)

    def stats(self, tier_stats: TierStats) -> TierStats:
        """Return what the tier itself has counted, together with the loads from it."""
        return replace(
            tier_stats,
            loads=self.loads,
            hit_tokens=self.hit_tokens,
            loaded_bytes=self.loaded_bytes,
            load_s=self.load_s,
            failures=self.failures + tier_stats.failures,
        )
