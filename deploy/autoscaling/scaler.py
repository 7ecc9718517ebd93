"""The rules that turn the workers' figures into a number of workers. Nothing here does I/O."""

from collections import deque
from collections.abc import Hashable, Mapping
from math import ceil
from statistics import fmean
from typing import Generic, TypeVar

from ...configs.settings import AutoscalingSettings
from ...workers.common.protocol.scaling import ScalingStats
from .averages import MovingAverage
from .goal import GoalModel

Worker = TypeVar("Worker", bound=Hashable)

SAMPLE_S = 2.0  # how often workers report their figures

# These apply to scaling by requests, unless the settings give others.
UPSCALE_DELAY_S = 10.0
DOWNSCALE_DELAY_S = 300.0
_REQUESTS_WINDOW_S = 1.0, 10.0  # requests are averaged over the upscale delay, within these bounds

_ASSUMED_START_S = 60.0  # until a worker's start has been timed
# A quicker start would leave too few requests to judge by, and a slower one was a wait for a node.
_START_BOUNDS_S = 20.0, 600.0


class Scaler(Generic[Worker]):
    """Scales one model, to its latency goal if it has one, and otherwise by its requests."""

    def __init__(self, settings: AutoscalingSettings, least: int) -> None:
        self.start_s = _ASSUMED_START_S  # from asking for a worker until it reports
        self._settings = settings
        self._least = least
        self._goal = GoalModel(settings) if settings.has_goal else None
        self._now_s: float | None = None
        self._stats: Mapping[Worker, ScalingStats] = {}
        self._values: dict[Worker, MovingAverage] = {}
        self._asked_at_s: deque[float] = deque()  # for each worker that is still to come
        self._requests: deque[tuple[float, float]] = deque()  # (time, the fleet's requests)
        self._wishes: deque[tuple[float, int]] = deque()  # (time, wanted workers), decreasing
        self._direction = 0  # 1 if more workers are wanted, and -1 if fewer
        self._direction_since_s = 0.0

    @property
    def loss_costs(self) -> dict[Worker, float]:
        """For each worker, the work per second that others would have if it and its cache left."""
        return {worker: value.value for worker, value in self._values.items()}

    def decide(self, now_s: float, target: int, stats: Mapping[Worker, ScalingStats]) -> int:
        """Return how many workers there should be. Call this every few seconds, or more often.

        `target` is how many there are or have been asked for, and `stats` has the latest figures of
        those that are running.
        """
        elapsed_s = 0.0 if self._now_s is None else now_s - self._now_s
        self._now_s = now_s
        self._time_starts(now_s, target, stats)
        change = self._take(stats, elapsed_s)
        if not stats:
            return target
        if self._goal:
            self._goal.observe(elapsed_s, change, list(stats.values()), self.start_s)
            needed = self._goal.workers_needed(self.start_s)
            self._goal.learn(change, self._least, self.start_s)
            wanted = self._recent_peak(now_s, self._bounded(needed))
        else:
            wanted = self._bounded(self._for_requests(now_s))
        return self._delayed(now_s, target, wanted)

    def _bounded(self, workers: float) -> int:
        return max(self._least, ceil(min(workers, self._settings.max_workers)))

    def _time_starts(self, now_s: float, target: int, stats: Mapping[Worker, object]) -> None:
        for _ in stats.keys() - self._stats.keys():
            if self._asked_at_s:
                shortest_s, longest_s = _START_BOUNDS_S
                took_s = min(max(now_s - self._asked_at_s.popleft(), shortest_s), longest_s)
                self.start_s += (took_s - self.start_s) / 2
        starting = max(0, target - len(stats))
        while len(self._asked_at_s) > starting:
            self._asked_at_s.pop()
        self._asked_at_s.extend([now_s] * (starting - len(self._asked_at_s)))

    def _take(self, stats: Mapping[Worker, ScalingStats], elapsed_s: float) -> ScalingStats:
        """Return how much the figures have changed, summed over the workers that were known."""
        changes = [ScalingStats()]
        self._values = {worker: self._values.get(worker) or MovingAverage() for worker in stats}
        for worker, new in stats.items():
            old = self._stats.get(worker, new)
            change = ScalingStats(*(after - before for after, before in zip(new, old, strict=True)))
            self._values[worker].add(change.work_s + change.saved_s, elapsed_s, self.start_s)
            changes.append(change)
        self._stats = stats
        return ScalingStats(*map(sum, zip(*changes, strict=True)))

    def _for_requests(self, now_s: float) -> float:
        shortest_s, longest_s = _REQUESTS_WINDOW_S
        window_s = min(max(self._upscale_delay_s, shortest_s), longest_s)
        self._requests.append((now_s, sum(each.requests for each in self._stats.values())))
        while self._requests[0][0] <= now_s - window_s:
            self._requests.popleft()
        return fmean(requests for _, requests in self._requests) / self._settings.target_requests

    def _recent_peak(self, now_s: float, wanted: int) -> int:
        """Return the most workers that were wanted lately.

        By default a spare worker is kept for as long as it would take to start one again.
        """
        delay_s = self._settings.downscale_delay_s
        while self._wishes and self._wishes[-1][1] <= wanted:
            self._wishes.pop()
        self._wishes.append((now_s, wanted))
        while self._wishes[0][0] < now_s - (self.start_s if delay_s is None else delay_s):
            self._wishes.popleft()
        return self._wishes[0][1]

    @property
    def _upscale_delay_s(self) -> float:
        delay_s = self._settings.upscale_delay_s
        return (0.0 if self._goal else UPSCALE_DELAY_S) if delay_s is None else delay_s

    def _delayed(self, now_s: float, target: int, wanted: int) -> int:
        """Return `wanted` once it has been on one side of `target` for that side's delay."""
        direction = (wanted > target) - (wanted < target)
        if direction != self._direction:
            self._direction = direction
            self._direction_since_s = now_s
        delay_s = self._settings.downscale_delay_s
        if direction > 0:
            delay_s = self._upscale_delay_s
        elif self._goal:
            delay_s = 0.0  # `_recent_peak` has waited already
        elif delay_s is None:
            delay_s = DOWNSCALE_DELAY_S
        if now_s - self._direction_since_s < delay_s:
            return target
        self._direction = 0
        return wanted
