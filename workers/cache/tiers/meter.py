"""How fast a tier has been lately, and what it has done."""

from collections.abc import Callable
from typing import NamedTuple

from ...common.protocol.events import TierRate, TierStats

_HALF_LIFE_S = 30.0
_PRIOR_BYTES = 8 << 20
_PRIOR_WAITS = 0.5


class Speed(NamedTuple):
    latency_s: float
    bytes_per_s: float


class _Average:
    """It fades back to its prior, so a tier that was too slow to use is tried again."""

    def __init__(self, prior: float, weight: float, clock: Callable[[], float]) -> None:
        self._prior, self._prior_weight, self._clock = prior, weight, clock
        self._total = self._weight = 0.0
        self._at_s = clock()

    def add(self, total: float, weight: float) -> None:
        kept, self._at_s = self._kept(), self._clock()
        self._total, self._weight = kept * self._total + total, kept * self._weight + weight

    @property
    def value(self) -> float:
        kept = self._kept()
        total = kept * self._total + self._prior * self._prior_weight
        return total / (kept * self._weight + self._prior_weight)

    def _kept(self) -> float:
        return 0.5 ** ((self._clock() - self._at_s) / _HALF_LIFE_S)


class TierMeter:
    def __init__(self, prior: Speed, clock: Callable[[], float]) -> None:
        self.loads = self.hit_tokens = self.loaded_bytes = self.stored_bytes = self.failures = 0
        self.load_s = 0.0
        self._latency = _Average(prior.latency_s, _PRIOR_WAITS, clock)
        self._byte = _Average(1 / prior.bytes_per_s, _PRIOR_BYTES, clock)
        self._busy_until_s = clock()

    def seconds(self, size: int) -> float:
        return self._latency.value + size * self._byte.value

    def rate(self, token_bytes: float) -> TierRate:
        return TierRate(self._latency.value, token_bytes * self._byte.value, token_bytes)

    def observe_copy(self, size: int, seconds: float) -> None:
        self._byte.add(seconds, size)

    def observe_read(self, size: int, asked_s: float, began_s: float, ended_s: float) -> None:
        """Reads run side by side, so each counts only for the time that it adds."""
        if asked_s >= self._busy_until_s:
            self._latency.add(max(0.0, began_s - asked_s), 1)
        self._byte.add(max(0.0, ended_s - max(began_s, self._busy_until_s)), size)
        self._busy_until_s = max(self._busy_until_s, ended_s)

    def stats(self, kept: TierStats) -> TierStats:
        """Add the loads to what the tier itself has counted."""
        return TierStats(
            kept.bytes_held,
            kept.bytes_total,
            self.loads,
            self.hit_tokens,
            self.loaded_bytes,
            self.load_s,
            self.stored_bytes + kept.stored_bytes,
            kept.evictions,
            self.failures + kept.failures,
        )
