"""Plans the drafts that a head makes inside a step, on a device that must never wait.

The host fixes only how many drafts each row gets. The device makes and verifies them, and starts
the next step from as many as it accepted.
"""

from ..sampling.sample import Sample
from ..scheduler.drafts_in_flight import reserve_drafts, reserve_slots
from ..scheduler.plan import StepPlan
from ..scheduler.scheduler import Scheduler
from ..step import MAX_STEP_DRAFTS
from ..step_costs import StepCosts, StepWork
from .drafter import AcceptanceRate
from .head_costs import FIRST, LATER, HeadRecord

_PROBED_ROWS = 4


class OverlappedHead:
    """Gives the decoding rows placeholders, which the head fills with its drafts."""

    def __init__(self, record: HeadRecord, costs: StepCosts, max_drafts: int) -> None:
        self._record = record
        self._costs = costs
        self._max_drafts = min(max_drafts, record.limits.max_drafts)
        self._depth = 0  # of the last step

    def expected_tokens(self, sample: Sample) -> float:
        """Return how many drafts a row should get accepted if the head drafts for it."""
        if sample.sequence.row is None or not sample.takes_unseen_drafts:
            return 0.0
        rate = self._rate(sample)
        return rate.chance(FIRST) * sum(rate.chance(LATER) ** n for n in range(self._depth))

    def add_drafts(self, scheduler: Scheduler, plan: StepPlan, token_s: float) -> None:
        """Add placeholders to the rows that have no other drafts, if the head's would pay."""
        record, costs, decoding = self._record, self._costs, scheduler.decoding
        planned = scheduler.capacity.step_tokens - plan.budget
        room = min(plan.budget, MAX_STEP_DRAFTS - sum(map(len, plan.drafts.values())))
        context_each = decoding.context_tokens // len(decoding)
        min_chance = costs.draft_seconds(planned, context_each) / token_s
        if costs.padding_seconds(planned):
            min_chance = 0.0
        samples = [
            each
            for each in decoding.samples
            if each.takes_unseen_drafts and not plan.drafts.get(each.sequence)
        ]
        chances = {each: self._rate(each).chance(FIRST) for each in samples}
        chosen = [each for each in samples if chances[each] > min_chance]
        del chosen[min(room, record.limits.max_rows) :]
        rows = len(chosen)

        def step_s(drafts: int) -> float:
            work = StepWork(planned + drafts, len(decoding) + drafts, drafts * context_each)
            return costs.seconds(work)

        def cost_s(depth: int) -> float:
            verify_s = step_s(rows * depth) - step_s(0)
            return record.costs.seconds(rows, rows * context_each, depth) + verify_s

        self._depth = 0
        if chosen:
            # A recurrent row's chunk may cross only one block's end, where it saves a snapshot.
            limit = min(self._max_drafts, room // rows, scheduler.capacity.block_size - 1)
            first_gain_s = sum([chances[each] for each in chosen]) * token_s
            later_chance = sum([self._rate(each).chance(LATER) for each in chosen]) / rows
            self._depth = record.best_depth(first_gain_s, later_chance, limit, cost_s)
        depth = self._depth
        if not depth and samples:
            chosen = samples[: min(_PROBED_ROWS, room, record.limits.max_rows)]
            rows = len(chosen)
            depth = 1 if record.may_probe(step_s(0), cost_s(1)) else 0
        for sample in chosen if depth else ():
            self._add_placeholders(scheduler, plan, sample, depth)
        if drafted := len(plan.head_drafted):
            plan.head_s = record.costs.seconds(drafted, drafted * context_each, depth)

    def observe(self, sample: Sample, accepted: int, drafts: int) -> None:
        self._record.judge(self._rate(sample), accepted, min(accepted + 1, drafts))

    def _rate(self, sample: Sample) -> AcceptanceRate:
        return self._record.rate(sample.sequence, sample.params.temperature > 0)

    def _add_placeholders(
        self, scheduler: Scheduler, plan: StepPlan, sample: Sample, depth: int
    ) -> None:
        sequence = sample.sequence
        depth = min(depth, sample.params.max_length - sequence.longest - 1)
        masks = self._record.limits.pass_tokens - 1
        if depth <= 0 or sequence.longest + masks > scheduler.capacity.context_tokens:
            return
        if masks and reserve_slots(scheduler, sequence, masks) < masks:
            return
        if depth := reserve_drafts(scheduler, plan, sequence, depth):
            plan.drafts[sequence] = [0] * depth
            plan.head_drafted.append(sequence)
