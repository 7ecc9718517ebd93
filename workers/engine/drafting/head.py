"""Drafts with a learned head before a step is built, on a device that the host waits for anyway.

The host sees each draft and the head's confidence in it. So it stops the head as soon as that is
unsure, and can weigh each of its tokens against one that was looked up.
"""

from array import array
from collections import deque
from functools import cache
from operator import eq
from time import perf_counter

from ..runner import HeadRunner
from ..scheduler.drafts_in_flight import reserve_slots
from ..scheduler.scheduler import Scheduler
from ..sequence import Sequence
from ..step import MAX_STEP_DRAFTS, Constraint, DecodeRows
from .drafter import AcceptanceRate, DraftKind, Proposal
from .head_costs import FIRST, LATER, HeadRecord, pass_work

_GOOD_ENOUGH = 0.7  # the head is not asked about a looked-up draft that is this likely
_PROBED_ROWS = 4
_RESTING_STEPS = 7  # between decisions, while the head would not pay even without lookups
# A draft's prior chance with no confidence and with full confidence, by what the lookups said.
_PRIORS = {"nothing": (0.1, 0.9), "the same": (0.45, 0.98), "another token": (0.08, 0.8)}


class _Row:
    """Merges a head's drafts for one sequence with those that were looked up for it."""

    def __init__(self, proposal: Proposal, rate: AcceptanceRate, drafter: str) -> None:
        self.proposal = proposal
        self.rate = rate
        self.start = len(proposal.sequence.tokens)
        self.drafted: list[int] = []  # by the head, whether or not they were proposed
        self.wants_head = True
        self._drafter = drafter
        self._has_room = True
        self._lookups = proposal.tokens, proposal.kinds
        self._looked_up = deque(
            zip(proposal.tokens, proposal.kinds, proposal.from_prediction, strict=True)
        )
        proposal.clear()

    def take(self, token: int, confidence: float) -> None:
        """Add the head's next token to the proposal, unless a looked-up one is likelier."""
        chance, looked_up = self.proposal.acceptance.chance, self._looked_up
        self.drafted.append(token)
        said, from_prediction = "nothing", False
        if looked_up:
            other, other_kind, from_prediction = looked_up.popleft()
            said = "the same" if other == token else "another token"
        kind = _kind(self._drafter, said, min(9, int(10 * confidence)))
        if said == "another token":
            if chance(_disputed(other_kind)) > chance(kind):
                looked_up.appendleft((other, _disputed(other_kind), from_prediction))
                self.wants_head = False
                return
            looked_up.clear()
            from_prediction = False
        self._has_room = self.proposal.add(token, kind, from_prediction)
        lookup_is_sure = bool(looked_up) and chance(looked_up[0][1]) >= _GOOD_ENOUGH
        self.wants_head = self._has_room and not lookup_is_sure

    def next_gain(self) -> float:
        """Return the tokens that one more pass should gain, net of the cost of verifying them."""
        proposal, kind, missed = self.proposal, LATER, 1.0
        if self._looked_up:
            kind, missed = FIRST, 1 - proposal.acceptance.chance(self._looked_up[0][1])
        return missed * max(0.0, proposal.chance * self.rate.chance(kind) - proposal.min_chance)

    def finish(self) -> None:
        """Add the looked-up drafts that the head has not contradicted."""
        while self._has_room and self._looked_up:
            self._has_room = self.proposal.add(*self._looked_up.popleft())

    def judge(self, record: HeadRecord) -> None:
        """Compare the drafts with the sequence's tokens since, whether verified or not.

        The head is judged only from where the lookups fail. It is mostly right where they are, but
        gains nothing there.
        """
        proposal, (tokens, kinds) = self.proposal, self._lookups
        actual = proposal.sequence.tokens[self.start :]
        found = _matching(tokens, actual)
        for depth, kind in enumerate(kinds[: min(found + 1, len(actual), len(self.drafted))]):
            # The proposal gave this draft another kind, so nothing else judges its own.
            proposal.acceptance.observe(kind, depth < found)
        accepted = _matching(self.drafted, actual)
        judged = min(accepted + 1, len(self.drafted), len(actual))
        record.judge(self.rate, accepted - found, judged - found)


class HeadDrafter:
    """Runs the head for the decoding rows, for as long as its drafts should save time."""

    def __init__(self, runner: HeadRunner, record: HeadRecord) -> None:
        self._runner = runner
        self._record = record
        self._last_rows: list[_Row] = []
        self._resting_steps = 0

    def propose(self, proposals: list[Proposal], token_s: float, scheduler: Scheduler) -> None:
        if scheduler.last_stage_is_busy:
            return  # Waiting for the head would empty the pipeline.
        if self._resting_steps:
            self._resting_steps -= 1
            return
        started_at_s = perf_counter()  # The head's cost includes all the work around its passes.
        for row in self._last_rows:
            row.judge(self._record)
        self._last_rows = []
        chosen, depth = self._choose(proposals, token_s)
        depths = {each.sequence: self._reserve(each, depth, scheduler) for each in chosen}
        chosen = [each for each in chosen if depths[each.sequence]]
        if not chosen:
            return
        record = self._record
        rows = [_Row(each, self._rate(each), record.limits.kind) for each in chosen]
        work = pass_work(len(rows), sum([row.start for row in rows]))
        inputs: DecodeRows | None = _decode_rows(chosen, depths)
        costs, gain_s = record.costs.first, float("inf")
        while gain_s > costs.seconds(work):
            # The reserved blocks may hold evicted pages, which the tiers have to save first.
            drafts = scheduler.tiers.submit_step(self._runner.draft, inputs)
            gain_s = 0.0
            for row, token, confidence in zip(rows, drafts.tokens, drafts.confidences, strict=True):
                row.wants_head &= token >= 0
                if row.wants_head:
                    row.take(token, confidence)
                    row.wants_head &= len(row.drafted) < depths[row.proposal.sequence]
                if row.wants_head:
                    gain_s += row.next_gain() * token_s
            ended_at_s = perf_counter()
            costs.observe(work, ended_at_s - started_at_s)
            inputs, costs, started_at_s = None, record.costs.later, ended_at_s
        for row in rows:
            row.finish()
        self._last_rows = rows

    def _rate(self, proposal: Proposal) -> AcceptanceRate:
        return self._record.rate(proposal.sequence, proposal.params.temperature > 0)

    def _choose(self, proposals: list[Proposal], token_s: float) -> tuple[list[Proposal], int]:
        """Return the proposals for which to run the head, and the most drafts to make for each."""
        record, limits = self._record, self._record.limits
        chosen, context_tokens = [], 0
        chances = gained = 0.0  # expected first drafts: without lookups, and beyond them
        for proposal in proposals:
            looked_up = proposal.chances[0] if proposal.chances else 0.0
            if proposal.sequence.row is not None and looked_up < _GOOD_ENOUGH:
                chosen.append(proposal)
                chance = self._rate(proposal).chance(FIRST)
                chances += chance
                gained += chance * (1 - looked_up)
                context_tokens += len(proposal.sequence.tokens)
                if len(chosen) == limits.max_rows:
                    break
        if not chosen:
            return [], 0
        rows = len(chosen)
        limit = min(limits.max_drafts, MAX_STEP_DRAFTS // rows)
        verify_s = rows * chosen[0].min_chance * token_s

        def cost_s(depth: int) -> float:
            return record.costs.seconds(rows, context_tokens, depth) + depth * verify_s

        later_chance = self._rate(chosen[0]).chance(LATER)
        if record.best_depth(gained * token_s, later_chance, limit, cost_s):
            return chosen, limit
        pays_alone = record.best_depth(chances * token_s, later_chance, limit, cost_s)
        resting_steps = 0 if pays_alone else _RESTING_STEPS
        probed = min(rows, _PROBED_ROWS)
        probe_s = record.costs.seconds(probed, context_tokens * probed // rows, 1)
        if record.may_probe(token_s * len(proposals) * (1 + resting_steps), probe_s):
            return chosen[:probed], limit
        self._resting_steps = resting_steps
        return [], 0

    def _reserve(self, proposal: Proposal, depth: int, scheduler: Scheduler) -> int:
        """Reserve the slots that the head writes, and return how many drafts they allow."""
        sequence, limits = proposal.sequence, self._record.limits
        depth = min(depth, proposal.limit)
        if limits.pass_tokens == 1:
            return 1 + reserve_slots(scheduler, sequence, depth - 1)
        masks = limits.pass_tokens - 1
        fits = len(sequence.tokens) + masks <= scheduler.capacity.context_tokens
        return depth if fits and reserve_slots(scheduler, sequence, masks) == masks else 0


def _matching(drafts: list[int], actual: "array[int]") -> int:
    """Return how many of the first drafts came true."""
    return [*map(eq, drafts, actual), False].index(False)


def _decode_rows(proposals: list[Proposal], depths: dict[Sequence, int]) -> DecodeRows:
    """Return a row for each proposal, with a placeholder for each draft that it may get."""
    sequences = [each.sequence for each in proposals]
    tokens = array("i")
    for sequence in sequences:
        tokens.extend([sequence.tokens[-1], *[0] * depths[sequence]])
    return DecodeRows(
        tokens=tokens.tobytes(),
        starts=array("i", [each.computed for each in sequences]).tobytes(),
        tables=list(zip(*[each.table.packed for each in sequences], strict=True)),
        params=[each.params for each in proposals],
        query_lens=array("i", [1 + depths[each] for each in sequences]).tobytes(),
        constraints={
            row: Constraint(each.sequence.tokens.tobytes())
            for row, each in enumerate(proposals)
            if each.params.sampling.penalised
        },
    )


@cache
def _kind(drafter: str, lookups_said: str, tenth: int) -> DraftKind:
    """Return the kind of a head's drafts whose confidence lies in that tenth."""
    low, high = _PRIORS[lookups_said]
    return DraftKind((lookups_said, tenth), low + (high - low) * tenth / 9, drafter)


@cache
def _disputed(kind: DraftKind) -> DraftKind:
    """Return the kind of a looked-up draft with which the head disagrees."""
    return kind._replace(label=("disputed", kind.label), prior=kind.prior / 2)
