"""Chooses, for each sequence and step, how many drafts are worth verifying."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter

from ..sampling.request_state import RequestState
from ..sampling.sample import Sample
from ..scheduler.plan import StepPlan
from ..scheduler.scheduler import Scheduler
from ..sequence import Sequence, SequenceGroup
from ..step import MAX_STEP_DRAFTS
from ..step_costs import StepCosts, StepWork
from .drafter import AcceptanceRate, Drafter, KindCounts, Proposal

_MEMORY = 0.98
_SLOWEST_GAIN, _FASTEST_GAIN = 1.0, 2.0
_CERTAIN = 0.98
_STRAGGLING = 0.4
_SPARE_TIME = 0.005  # the share of its time that a device may wait for drafts that do not come
_CREDIT_STEPS = 8


@dataclass(slots=True)
class DraftCounts:
    drafted: int = 0
    accepted: int = 0


class Speculator:
    """A draft is verified when its chance times a token's cost exceeds what it adds to the step."""

    def __init__(self, drafters: list[Drafter], costs: StepCosts, max_drafts: int) -> None:
        self.counts = DraftCounts()
        self._drafters, self._costs, self._max_drafts = drafters, costs, max_drafts
        self._counts_by_kind: dict[bool, KindCounts] = {False: {}, True: {}}  # greedy, sampled
        self._acceptance: dict[SequenceGroup, dict[Sequence, AcceptanceRate]] = defaultdict(dict)
        self._pending: dict[Sequence, tuple[Proposal, int]] = {}  # with how many are verified
        self._steps_saved = self._steps_spent = 1.0  # recent, in plain decoding steps
        self._credit_s = 0.0  # what drafts have saved, less what the device has waited for them

    @property
    def enabled(self) -> bool:
        return bool(self._drafters)

    @property
    def worth_waiting(self) -> bool:
        """Drafts follow a sequence's last token, so a step with them cannot be built ahead."""
        return self.enabled and self._credit_s > 0

    def note_step(self, step_s: float) -> None:
        self._credit_s = min(self._credit_s + _SPARE_TIME * step_s, _CREDIT_STEPS * step_s)

    def note_wait(self, idle_s: float) -> None:
        self._credit_s -= idle_s

    def draft(
        self, scheduler: Scheduler, plan: StepPlan, searches: Mapping[SequenceGroup, RequestState]
    ) -> dict[Sequence, list[int]]:
        """Reserve room for drafts after the last tokens of sequences that draw in this step.

        Each that is returned, if only with no drafts, is to be observed.
        """
        started, decoding = perf_counter(), scheduler.decoding
        drawing = decoding.samples[:]
        count, context = len(decoding), decoding.context_tokens
        for sequence, tokens in zip(plan.sequences, plan.counts, strict=True):
            search = searches[sequence.seq_group]
            if search.draws and sequence.computed + tokens == len(sequence.tokens):
                count, context = count + 1, context + len(sequence.tokens)
                drawing += [search.samples[sequence]] if search.samples else []
        if not drawing or not plan.budget:
            return {}
        plain_s = self._costs.seconds(StepWork(count, count, 0, context))
        gain = min(max(self._steps_saved / self._steps_spent, _SLOWEST_GAIN), _FASTEST_GAIN)
        token_s = self._token_value_s(plain_s, count, context) / gain
        fed = scheduler.capacity.step_tokens - plan.budget
        own_s, padding_s = self._cost_s(fed, context // count)
        floor = max(0.0, own_s + min(padding_s, 0.0)) / token_s
        proposals = self._propose(drawing, floor, token_s) if floor < _CERTAIN else []

        lengths, expected, added_s = self._choose(proposals, fed, token_s)
        drafts = {}
        for proposal, length in zip(proposals, lengths, strict=True):
            length = length and scheduler.reserve_drafts(plan, proposal.sequence, length)
            self._pending[proposal.sequence] = proposal, length
            drafts[proposal.sequence] = proposal.tokens[:length]
        self._credit_s += expected * token_s - added_s
        added_s += perf_counter() - started
        self._steps_saved = _MEMORY * self._steps_saved + 1 + expected / count
        self._steps_spent = _MEMORY * self._steps_spent + 1 + added_s / plain_s
        return drafts

    def observe(self, search: RequestState, sequence: Sequence, emitted: list[int]) -> None:
        """Learn from what was emitted. That also tells of the first draft left unverified."""
        if sequence not in self._pending:
            return
        proposal, verified = self._pending.pop(sequence)
        hits = 0
        for draft, kind, token in zip(proposal.tokens, proposal.kinds, emitted, strict=False):
            proposal.acceptance.observe(kind, draft == token)
            hits += draft == token
        accepted = min(hits, verified)
        self.counts.drafted += verified
        self.counts.accepted += accepted
        search.output.accepted_prediction_tokens += sum(proposal.from_prediction[:hits])
        search.output.rejected_prediction_tokens += sum(proposal.from_prediction[hits:verified])

    def forget(self, seq_group: SequenceGroup) -> None:
        for sequence in self._acceptance.pop(seq_group, ()):
            self._pending.pop(sequence, None)
            for drafter in self._drafters:
                drafter.forget(sequence)

    def reset(self, tenant: str | None) -> None:
        """Drop what the drafters keep of one tenant's text, or of all."""
        running = [
            sequence
            for seq_group, sequences in self._acceptance.items()
            if tenant in (None, seq_group.request.tenant.id)
            for sequence in sequences
        ]
        for drafter in self._drafters:
            drafter.reset(tenant, running)

    def _token_value_s(self, plain_s: float, count: int, context: int) -> float:
        """What an accepted draft saves: its own row, and at best its share of a step's fixed cost.

        A batch that nobody joins takes as many steps as its slowest sequence, so that share is
        discounted by how unlikely all of them are to gain.
        """
        own_s = self._costs.draft_seconds(count - 1, 0)
        own_s += self._costs.rates.context_s * context / count
        return own_s + (plain_s / count - own_s) / count**_STRAGGLING

    def _propose(self, drawing: list[Sample], floor: float, token_s: float) -> list[Proposal]:
        proposals, samples = [], []
        for sample in drawing:
            sequence, params = sample.sequence, sample.params
            if sample.reasoning or not sequence.seq_group.request.speculative:
                continue
            rates = self._acceptance[sequence.seq_group]
            if sequence not in rates:
                sampled = params.temperature > 0
                rates[sequence] = AcceptanceRate(self._counts_by_kind[sampled], sampled)
            limit = min(self._max_drafts, params.max_length - len(sequence.tokens) - 1)
            if limit > 0:
                proposals.append(Proposal(sequence, params, rates[sequence], limit, floor))
                samples.append(sample)
        for drafter in self._drafters if proposals else ():
            drafter.propose(proposals, token_s)
        for sample, proposal in zip(samples, proposals, strict=True):
            if proposal.tokens:
                del proposal.chances[sample.usable_drafts(proposal.tokens) :]
        return [proposal for proposal in proposals if proposal.tokens]

    def _choose(
        self, proposals: list[Proposal], fed: int, token_s: float
    ) -> tuple[list[int], float, float]:
        """Take the likeliest drafts, as many as pay best. Return their lengths, gain and cost."""
        ranked = sorted(
            [(chance, at) for at, p in enumerate(proposals) for chance in p.chances], reverse=True
        )
        kept, best_s, expected, added_s = 0, 0.0, 0.0, 0.0
        gained = spent_s = 0.0
        for taken, (chance, at) in enumerate(ranked[:MAX_STEP_DRAFTS]):
            own_s, padding_s = self._cost_s(fed + taken, len(proposals[at].sequence.tokens))
            if chance * token_s <= own_s + min(padding_s, 0.0):
                break
            gained, spent_s = gained + chance, spent_s + own_s + padding_s
            if (profit_s := gained * token_s - spent_s) > best_s:
                kept, best_s, expected, added_s = taken + 1, profit_s, gained, spent_s
        lengths = [0] * len(proposals)
        for _, at in ranked[:kept]:
            lengths[at] += 1
        return lengths, expected, added_s

    def _cost_s(self, fed: int, context: int) -> tuple[float, float]:
        """Of one more draft: its own, and that of the padding which it adds or takes the place of.

        The first draft in a larger bucket pays for all of it, and the others ride nearly free.
        """
        padding_s = self._costs.padding_seconds(fed + 1) - self._costs.padding_seconds(fed)
        return self._costs.draft_seconds(fed, context), padding_s
