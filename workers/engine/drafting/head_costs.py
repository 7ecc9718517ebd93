"""What a head can draft, how long that takes, and how often its drafts are accepted."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from ...common.protocol.worker_info import Capacity
from ..runner import HeadRunner
from ..sequence import Sequence, SequenceGroup
from ..step import DecodeRows, HeadLimits
from ..step_costs import StepCosts, StepWork
from ..warmup import Timings, synthetic_step
from .drafter import AcceptanceRate, DraftKind, KindCounts

FIRST = DraftKind("first", 0.6)
LATER = DraftKind("later", 0.6)  # given that the drafts before it are accepted
_TIMED_SHAPES = ((1, 16), (1, 1024), (4, 16), (16, 16))  # (sequences, context tokens)
_TIMED_ROUNDS = 3
_PROBING_FRACTION = 0.002  # of the time, for trying a head that does not pay


@dataclass(frozen=True)
class HeadCosts:
    """The time of a head's first draft for some rows, and of each later draft."""

    first: StepCosts
    later: StepCosts

    def seconds(self, rows: int, context_tokens: int, depth: int) -> float:
        work = pass_work(rows, context_tokens)
        return self.first.seconds(work) + (depth - 1) * self.later.seconds(work)


def pass_work(rows: int, context_tokens: int) -> StepWork:
    return StepWork(rows, 0, 0, context_tokens)


def time_head(runner: HeadRunner, limits: HeadLimits, capacity: Capacity) -> HeadCosts:
    """Time some drafts. This overwrites KV, so the cache must hold nothing yet."""
    first: Timings = []
    later: Timings = []
    for sequences, context in _TIMED_SHAPES:
        depth = min(2, limits.max_drafts)
        rows = _synthetic_rows(capacity, min(sequences, limits.max_rows), context, limits, depth)
        rounds = []
        for _ in range(_TIMED_ROUNDS):
            moments = [perf_counter()]
            for each in (rows, None)[:depth]:
                runner.draft(each)
                moments.append(perf_counter())
            rounds.append((moments[1] - moments[0], moments[-1] - moments[-2]))
        work = pass_work(len(rows), sum(array("i", rows.starts)))
        first.append((work, min(seconds for seconds, _ in rounds)))
        later.append((work, min(seconds for _, seconds in rounds)))
    return HeadCosts(StepCosts(first), StepCosts(later))


def _synthetic_rows(
    capacity: Capacity, sequences: int, context: int, limits: HeadLimits, depth: int
) -> DecodeRows:
    step = synthetic_step(capacity, sequences, max(limits.pass_tokens, depth), earlier=context)
    chunks = step.chunks
    return DecodeRows(
        tokens=bytes(4 * (1 + depth) * len(chunks)),
        starts=array("i", [chunk.start for chunk in chunks]).tobytes(),
        tables=list(zip(*[chunk.tables for chunk in chunks], strict=True)),
        params=[request.params for request in step.sampling_requests],
        query_lens=array("i", [1 + depth] * len(chunks)).tobytes(),
    )


class HeadRecord:
    """Learns how often a head is right for each sequence, and decides how deep it should draft."""

    def __init__(self, limits: HeadLimits, costs: HeadCosts) -> None:
        self.limits = limits
        self.costs = costs
        self._counts: dict[bool, KindCounts] = {False: {}, True: {}}  # greedy, sampled
        self._rates: dict[SequenceGroup, dict[Sequence, AcceptanceRate]] = defaultdict(dict)
        self._credit_s = 0.0

    def rate(self, sequence: Sequence, sampled: bool) -> AcceptanceRate:
        rates = self._rates[sequence.seq_group]
        if sequence not in rates:
            rates[sequence] = AcceptanceRate(self._counts[sampled], sampled)
        return rates[sequence]

    def judge(self, rate: AcceptanceRate, accepted: int, judged: int) -> None:
        """Record that `judged` drafts met the model's tokens, and that the first few matched."""
        for depth in range(judged):
            rate.observe(LATER if depth else FIRST, depth < accepted)

    def forget(self, seq_group: SequenceGroup) -> None:
        self._rates.pop(seq_group, None)

    def best_depth(
        self, first_gain_s: float, later_chance: float, limit: int, cost_s: Callable[[int], float]
    ) -> int:
        """Return the number of drafts for each row that saves the most time, or 0 if none does.

        `first_gain_s` is what the first drafts should save, and `cost_s` gives the time of drafting
        and verifying to a depth.
        """
        best_depth, best_profit_s = 0, 0.0
        gain_s = 0.0
        for depth in range(1, limit + 1):
            gain_s += first_gain_s * later_chance ** (depth - 1)
            profit_s = gain_s - cost_s(depth)
            if profit_s > best_profit_s:
                best_depth, best_profit_s = depth, profit_s
            # All the deeper drafts together save less than this.
            rest_s = first_gain_s * later_chance**depth * (limit - depth)
            if profit_s + rest_s <= best_profit_s:
                break
        return best_depth

    def may_probe(self, step_s: float, probe_s: float) -> bool:
        """Return whether to try the head although it does not pay. Call this once a step."""
        self._credit_s += _PROBING_FRACTION * step_s
        if self._credit_s < probe_s:
            return False
        self._credit_s = 0.0
        return True
