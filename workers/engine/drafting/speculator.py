"""Chooses, for each sequence and step, how many drafts are worth verifying."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from time import perf_counter

from ...common.protocol.events import DrafterStats
from ...common.protocol.outputs import Output
from ..runner import HeadRunner
from ..sampling.request_state import RequestState
from ..sampling.sample import Sample
from ..scheduler import drafts_in_flight
from ..scheduler.plan import StepPlan
from ..scheduler.scheduler import Scheduler
from ..sequence import Sequence, SequenceGroup
from ..step import MAX_STEP_DRAFTS
from ..step_costs import StepCosts, StepWork
from .drafter import AcceptanceRate, Drafter, KindCounts, Proposal
from .head import HeadDrafter
from .head_costs import HeadRecord
from .overlapped import OverlappedHead

_DECAY = 0.98  # of the running estimate of the speedup, for each step
_MIN_SPEEDUP, _MAX_SPEEDUP = 1.0, 2.0  # that estimate is clamped to these
_MAX_CHANCE = 0.98  # if only likelier drafts would pay, the drafters are not asked
_STRAGGLER_EXPONENT = 0.4  # see `_token_value_s`
# Even while drafts do not pay, the device may idle for this fraction of its time to try them.
_PROBING_FRACTION = 0.005
_MAX_CREDIT_STEPS = 8


class DraftCounts:
    """How many drafts have been verified, and how many of those were accepted."""

    def __init__(self) -> None:
        self.drafted = 0
        self.accepted = 0
        # For each drafter, the verified and the accepted drafts at each position.
        self._by_position: dict[str, list[list[int]]] = defaultdict(list)

    def add(self, drafters: list[str], accepted: int) -> None:
        """Count one sequence's verified drafts, given the drafter of each."""
        self.drafted += len(drafters)
        self.accepted += min(accepted, len(drafters))
        for position, drafter in enumerate(drafters):
            counts = self._by_position[drafter]
            while len(counts) <= position:
                counts.append([0, 0])
            counts[position][0] += 1
            counts[position][1] += position < accepted

    def by_drafter(self) -> dict[str, DrafterStats]:
        return {
            drafter: DrafterStats(*zip(*counts, strict=True))
            for drafter, counts in self._by_position.items()
        }


class Speculator:
    """Asks the drafters for proposals, and picks the drafts that a step verifies.

    A draft is verified if its chance of acceptance, times the time that an accepted token saves,
    exceeds the time that it adds to the step.
    """

    def __init__(self, drafters: list[Drafter], costs: StepCosts, max_drafts: int) -> None:
        self.counts = DraftCounts()
        self._drafters = drafters
        self._costs = costs
        self._max_drafts = max_drafts
        self._head_record: HeadRecord | None = None
        self._counts_by_kind: dict[bool, KindCounts] = {False: {}, True: {}}  # greedy, sampled
        self._acceptance: dict[SequenceGroup, dict[Sequence, AcceptanceRate]] = defaultdict(dict)
        self._pending: dict[Sequence, tuple[Proposal, int]] = {}  # with how many are verified
        # Recent progress and recent time, both in steps without drafts. Their ratio is the speedup.
        self._steps_saved = 1.0
        self._steps_spent = 1.0
        self._credit_s = 0.0  # what drafts have saved, less what the device has waited for them

    def use_head(self, runner: HeadRunner, record: HeadRecord) -> None:
        """Draft with the model's head too: before a step, or inside it if steps overlap."""
        self._head_record = record
        self._head = HeadDrafter(runner, record)
        self._overlapped_head = OverlappedHead(record, self._costs, self._max_drafts)

    @property
    def has_head(self) -> bool:
        return self._head_record is not None

    @property
    def enabled(self) -> bool:
        return bool(self._drafters) or self.has_head

    @property
    def worth_waiting(self) -> bool:
        """Whether the host's drafts save more time than overlapping the steps would.

        They follow a sequence's last token, so a step that has them cannot be built ahead.
        """
        return bool(self._drafters) and self._credit_s > 0

    def note_step(self, step_s: float) -> None:
        """Earn a little credit with each step, so that drafting is tried again now and then.

        A debt is at most one step, so that a single stall cannot stop the drafts for long.
        """
        credit_s = self._credit_s + _PROBING_FRACTION * step_s
        self._credit_s = min(max(credit_s, -step_s), _MAX_CREDIT_STEPS * step_s)

    def note_wait(self, lost_s: float) -> None:
        """Charge the time that overlapping a step would have saved."""
        self._credit_s -= lost_s

    def note_prompts(self, sequences: list[Sequence]) -> None:
        """Have the next step try drafts if a prompt brings a prediction, however others fared."""
        requests = (sequence.seq_group.request for sequence in sequences)
        if any(request.prediction and request.speculative for request in requests):
            self._credit_s = max(self._credit_s, self._costs.rates.step_s)

    def draft(
        self, scheduler: Scheduler, plan: StepPlan, states: Mapping[SequenceGroup, RequestState]
    ) -> dict[Sequence, list[int]]:
        """Return drafts for the sequences that this step samples for, and reserve their KV.

        Call `observe` for each returned sequence, even if its list of drafts is empty.
        """
        started_at_s = perf_counter()
        samples = scheduler.decoding.samples[:]
        batch_size = len(samples)
        context_tokens = scheduler.decoding.context_tokens
        for sequence, num_tokens in zip(plan.sequences, plan.counts, strict=True):
            state = states[sequence.seq_group]
            if state.generates and sequence.computed + num_tokens == len(sequence.tokens):
                batch_size += 1
                context_tokens += len(sequence.tokens)
                if state.samples:  # beams take no drafts
                    samples.append(state.samples[sequence])
        if not samples or not plan.budget:
            return {}

        plain_step_s = self._costs.seconds(StepWork(batch_size, batch_size, 0, context_tokens))
        speedup = min(max(self._steps_saved / self._steps_spent, _MIN_SPEEDUP), _MAX_SPEEDUP)
        token_s = self._token_value_s(plain_step_s, batch_size, context_tokens) / speedup
        planned_tokens = scheduler.capacity.step_tokens - plan.budget
        draft_s, padding_s = self._draft_cost_s(planned_tokens, context_tokens // batch_size)
        min_chance = max(0.0, draft_s + min(padding_s, 0.0)) / token_s
        proposed = self._propose(samples, min_chance, token_s) if min_chance < _MAX_CHANCE else {}
        if proposed and self.has_head and not plan.drafts_overlap:
            self._head.propose(list(proposed.values()), token_s, scheduler)
        proposals, forgone_tokens = self._usable(proposed, plan.drafts_overlap)

        lengths, expected_tokens, added_s = self._choose(proposals, planned_tokens, token_s)
        reserve = scheduler.reserve_drafts
        if plan.drafts_overlap:
            reserve = partial(drafts_in_flight.reserve_drafts, scheduler)
        drafts = {}
        for proposal, wanted in zip(proposals, lengths, strict=True):
            length = reserve(plan, proposal.sequence, wanted) if wanted else 0
            self._pending[proposal.sequence] = proposal, length
            drafts[proposal.sequence] = proposal.tokens[:length]
        self._credit_s += max(0.0, (expected_tokens - forgone_tokens) * token_s - added_s)
        added_s += perf_counter() - started_at_s
        self._steps_saved = _DECAY * self._steps_saved + 1 + expected_tokens / batch_size
        self._steps_spent = _DECAY * self._steps_spent + 1 + added_s / plain_step_s
        return drafts

    def draft_unseen(self, scheduler: Scheduler, plan: StepPlan) -> None:
        """Have the head draft inside the step, for the rows that `draft` gave nothing.

        Call `observe_unseen` for each of `plan.head_drafted`.
        """
        rows, context_tokens = len(scheduler.decoding), scheduler.decoding.context_tokens
        plain_step_s = self._costs.seconds(StepWork(rows, rows, 0, context_tokens))
        token_s = self._token_value_s(plain_step_s, rows, context_tokens)
        self._overlapped_head.add_drafts(scheduler, plan, token_s)

    def observe_unseen(self, sample: Sample, emitted: list[int], drafts: int) -> None:
        assert self._head_record
        accepted = max(0, len(emitted) - 1)
        self._judge(sample.sequence, emitted)  # looked-up drafts that were not chosen
        self._overlapped_head.observe(sample, accepted, drafts)
        self.counts.add([self._head_record.limits.kind] * drafts, accepted)

    def observe(self, sequence: Sequence, emitted: list[int], output: Output) -> None:
        """Learn from the tokens that a step gave, and count predicted tokens in `output`.

        The last emitted token also tells whether the first unverified draft was right.
        """
        if sequence not in self._pending:
            return
        proposal, verified = self._pending[sequence]
        hits = self._judge(sequence, emitted)
        if verified:
            self.counts.add([kind.drafter for kind in proposal.kinds[:verified]], hits)
        output.accepted_prediction_tokens += sum(proposal.from_prediction[:hits])
        output.rejected_prediction_tokens += sum(proposal.from_prediction[hits:verified])

    def forget(self, seq_group: SequenceGroup) -> None:
        """Drop the state of a request that has finished or was cancelled."""
        if self._head_record:
            self._head_record.forget(seq_group)
        for sequence in self._acceptance.pop(seq_group, ()):
            self._pending.pop(sequence, None)
            for drafter in self._drafters:
                drafter.forget(sequence)

    def reset(self, tenant: str | None) -> None:
        """Drop what the drafters keep of one tenant's text, or of every tenant's."""
        running = [
            sequence
            for seq_group, sequences in self._acceptance.items()
            if tenant in (None, seq_group.request.tenant.id)
            for sequence in sequences
        ]
        for drafter in self._drafters:
            drafter.reset(tenant, running)

    def _judge(self, sequence: Sequence, emitted: list[int]) -> int:
        """Compare any pending proposal with the model's tokens. Return how many drafts matched."""
        if sequence not in self._pending:
            return 0
        proposal, _ = self._pending.pop(sequence)
        hits = 0
        for draft, kind, token in zip(proposal.tokens, proposal.kinds, emitted, strict=False):
            proposal.acceptance.observe(kind, draft == token)
            if draft != token:
                break
            hits += 1
        return hits

    def _token_value_s(self, plain_step_s: float, batch_size: int, context_tokens: int) -> float:
        """Return what an accepted draft saves: its row, and at best its part of a step's overhead.

        A batch that nobody joins takes as many steps as its slowest sequence, so that part is
        discounted by how unlikely all of the sequences are to gain.
        """
        row_s = self._costs.draft_seconds(batch_size - 1, 0)
        row_s += self._costs.rates.context_s * context_tokens / batch_size
        return row_s + (plain_step_s / batch_size - row_s) / batch_size**_STRAGGLER_EXPONENT

    def _propose(
        self, samples: list[Sample], min_chance: float, token_s: float
    ) -> dict[Sample, Proposal]:
        """Return the drafters' proposals for the samples that may take drafts."""
        proposed = {}
        for sample in samples:
            sequence, params = sample.sequence, sample.params
            if sample.reasoning or not sequence.seq_group.request.speculative:
                continue
            rates = self._acceptance[sequence.seq_group]
            if sequence not in rates:
                sampled = params.temperature > 0
                rates[sequence] = AcceptanceRate(self._counts_by_kind[sampled], sampled)
            limit = min(self._max_drafts, params.max_length - len(sequence.tokens) - 1)
            if limit > 0:
                proposed[sample] = Proposal(sequence, params, rates[sequence], limit, min_chance)
        for drafter in self._drafters if proposed else ():
            drafter.propose(list(proposed.values()), token_s)
        return proposed

    def _usable(
        self, proposed: dict[Sample, Proposal], head_follows: bool
    ) -> tuple[list[Proposal], float]:
        """Return the proposals that have drafts, each cut to those that its sample may verify.

        If `head_follows`, that drafts for the other rows, so a proposal has to promise more than it
        does. The second result is how many tokens it would have gained for the rows that do.
        """
        proposals, forgone_tokens = [], 0.0
        for sample, proposal in proposed.items():
            if not proposal.tokens:
                continue
            # `_choose` takes only drafts that have an entry in `chances`.
            del proposal.chances[sample.usable_drafts(proposal.tokens) :]
            by_head = self._overlapped_head.expected_tokens(sample) if head_follows else 0.0
            if sum(proposal.chances) < by_head:
                proposal.chances.clear()
            else:
                forgone_tokens += by_head
            proposals.append(proposal)
        return proposals, forgone_tokens

    def _choose(
        self, proposals: list[Proposal], planned_tokens: int, token_s: float
    ) -> tuple[list[int], float, float]:
        """Take the likeliest drafts of the whole batch, as many as save the most time.

        Return how many to take of each proposal, how many are expected to be accepted in all, and
        the time that they add to the step.
        """
        ranked = [(chance, i) for i, each in enumerate(proposals) for chance in each.chances]
        ranked.sort(reverse=True)
        best_count = 0
        best_profit_s = best_accepted = best_cost_s = 0.0
        accepted = cost_s = 0.0
        for taken, (chance, index) in enumerate(ranked[:MAX_STEP_DRAFTS]):
            context_tokens = len(proposals[index].sequence.tokens)
            draft_s, padding_s = self._draft_cost_s(planned_tokens + taken, context_tokens)
            if chance * token_s <= draft_s + min(padding_s, 0.0):
                break
            accepted += chance
            cost_s += draft_s + padding_s
            profit_s = accepted * token_s - cost_s
            if profit_s > best_profit_s:
                best_count = taken + 1
                best_profit_s, best_accepted, best_cost_s = profit_s, accepted, cost_s
        lengths = [0] * len(proposals)
        for _, index in ranked[:best_count]:
            lengths[index] += 1
        return lengths, best_accepted, best_cost_s

    def _draft_cost_s(self, step_tokens: int, context_tokens: int) -> tuple[float, float]:
        """Return the time of one more draft, and of the padding that it adds or (if < 0) replaces.

        A runner may pad a step's tokens up to one of a few sizes. The draft that takes the step to
        the next size pays for all of its padding, and the drafts after it are nearly free.
        """
        costs = self._costs
        padding_s = costs.padding_seconds(step_tokens + 1) - costs.padding_seconds(step_tokens)
        return costs.draft_seconds(step_tokens, context_tokens), padding_s
