"""Predicts how many workers will be needed to meet a latency goal, once a new one has started."""

from collections.abc import Sequence
from math import sqrt
from statistics import fmean

from ...configs.settings import AutoscalingSettings
from ...workers.common.protocol.scaling import ScalingStats
from .averages import MovingAverage, Trend

# Every memory is a multiple of a worker's start-up time, which is how far the model looks ahead.
_PRESENT_STARTS = 0.25  # for the backlog, the cache in use and the time per token
_COST_STARTS = 5.0  # for the work that a request brings, which a few long prompts can sway

_MAX_FULLNESS = 0.8  # beyond this, a request often finds its worker's cache or batch full
_MAX_GROWTH = 2.0  # how much the forecast may multiply the cache in use and the time per token
_LEAST_DECODING_SHARE = 0.1  # of the goal per token, if a step's fixed cost leaves less

# A queue whose load is L workers keeps its waits alike, whatever L, with L + margin x sqrt(L)
# workers. The right margin depends on the traffic and the goal, so it is learned from the misses.
_FIRST_MARGIN = 1.5
_MARGIN_BOUNDS = 0.25, 4.0
_MARGIN_GAIN = 0.5  # the margin grows by this if a start-up time has twice the misses allowed
_LEAST_REQUESTS = 200  # a start-up time with fewer requests counts as having this many
# The model aims this far below the share of misses that is allowed. And it always leaves this much
# of that share to waiting, even if prompts that are too long for the goal use up the whole.
_ALLOWANCE_RESERVE = 0.1


class GoalModel:
    """Follows one model's traffic. Call `observe`, `workers_needed` and `learn` in turn."""

    def __init__(self, settings: AutoscalingSettings) -> None:
        self.margin = _FIRST_MARGIN
        self._settings = settings
        self._arrivals = Trend()
        self._costed_arrivals = MovingAverage()
        self._costed_work = MovingAverage()
        self._answered = MovingAverage()
        self._unavoidable = MovingAverage()
        self._backlog_s = MovingAverage()
        self._fullness = MovingAverage()
        self._decoding_s = MovingAverage()
        self._step_s = 0.0
        self._running = 0
        self._for_work = 0.0  # the workers that the last prediction wanted for the work alone

    def observe(
        self, elapsed_s: float, change: ScalingStats, stats: Sequence[ScalingStats], start_s: float
    ) -> None:
        """Take in the running workers' figures, and their total `change` in `elapsed_s`."""
        self._running = len(stats)
        self._step_s = fmean(each.step_s for each in stats)
        self._arrivals.add(change.arrived, elapsed_s, start_s)
        for average, amount in (
            (self._costed_arrivals, change.arrived),
            (self._costed_work, change.work_s + change.backlog_s),
            (self._answered, change.answered),
            (self._unavoidable, change.unavoidable),
        ):
            average.add(amount, elapsed_s, _COST_STARTS * start_s)
        for average, level in (
            (self._backlog_s, sum(each.backlog_s for each in stats)),
            (self._fullness, sum(each.fullness for each in stats)),
            (self._decoding_s, sum(each.decoding_s for each in stats)),
        ):
            average.add(level * elapsed_s, elapsed_s, _PRESENT_STARTS * start_s)

    def workers_needed(self, start_s: float) -> float:
        """Return the most workers that the work, the cache or the time per token asks for."""
        rate_now = self._arrivals.after(0)
        rate = max(rate_now, self._arrivals.after(start_s))
        growth = min(rate / rate_now, _MAX_GROWTH) if rate_now else 1.0
        request_s = max(0.0, self._costed_work.total) / max(1.0, self._costed_arrivals.total)
        load = rate * request_s
        # The prompts that wait are to be computed within one more start-up time.
        self._for_work = load + self.margin * sqrt(load) + self._backlog_s.value / start_s
        needs = [self._for_work, growth * self._fullness.value / _MAX_FULLNESS]
        if goal_s := self._settings.tpot_goal_s:
            spare_s = max(goal_s - self._step_s, _LEAST_DECODING_SHARE * goal_s)
            needs.append(growth * self._decoding_s.value / spare_s)
        return max(needs)

    def learn(self, change: ScalingStats, least: int, start_s: float) -> None:
        """Raise the margin if more requests have missed the goal than may, and else lower it."""
        allowed = 1 - self._settings.within_goal
        unavoidable = self._unavoidable.total / max(1.0, self._answered.total)
        reserve = _ALLOWANCE_RESERVE * allowed
        avoidable = max(allowed - reserve - unavoidable, reserve)
        excess = change.missed - change.unavoidable - avoidable * change.answered
        # The misses say nothing about the margin while it does not decide the fleet's size.
        if excess > 0 and self._for_work > self._running + 1:
            return
        if excess > 0 and self._for_work >= self._settings.max_workers:
            return
        if excess < 0 and self._for_work <= least - 1:
            return
        requests = max(_LEAST_REQUESTS, self._answered.value * start_s)
        lowest, highest = _MARGIN_BOUNDS
        self.margin += _MARGIN_GAIN * excess / (allowed * requests)
        self.margin = min(max(self.margin, lowest), highest)
