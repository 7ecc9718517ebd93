"""Drafts with a smaller model, which has its own paged cache.

The draft model samples with the same random noise as the target model, so that the two tend to pick
the same token even at a temperature above 0.
"""

from array import array
from collections.abc import Collection
from dataclasses import dataclass, field
from math import exp
from time import perf_counter

from msgspec.structs import replace

from ...cache.cache import make_cache
from ...cache.table import BlockTable
from ...common.costs import prefill_seconds, prefill_tokens_within
from ...common.protocol.worker_info import Capacity
from ..runner import Runner
from ..sequence import Sequence
from ..step import QueryChunk, SamplerParams, SamplingRequest, Step, StepResult
from ..step_costs import StepCosts, StepWork
from .drafter import DraftKind, Proposal

# A kind of draft for each tenth of the probability that the draft model gives its token.
_KINDS = tuple(DraftKind(("model", tenth), 0.3 + 0.07 * tenth, "model") for tenth in range(10))
_PRIOR_CHANCE = 0.7  # of this model's drafts, until it has made some
_DECAY = 0.99  # of the running mean of those chances, for each draft
_GOOD_ENOUGH = 0.7  # another drafter's proposal is kept if its first draft is this likely
# The draft model may spend this long in one step on tokens that it has not seen. Without a limit, a
# slow device would look as if it had stalled.
_MAX_CATCH_UP_S = 2.0

_Feed = tuple[Proposal, list[int]]  # the tokens to feed for one proposal


@dataclass(slots=True)
class _DraftState:
    """What the draft model has computed of one sequence."""

    table: BlockTable
    params: SamplerParams
    computed: int = 0  # of the sequence's committed tokens
    drafts: list[int] = field(default_factory=list)  # drafts whose KV follows those


class ModelDrafter:
    """Proposes the draft model's tokens, whenever they should save more time than they take.

    The draft model's KV catches up only when it drafts, so an unused drafter costs nothing.
    """

    def __init__(self, runner: Runner, capacity: Capacity, costs: StepCosts) -> None:
        self.cache = make_cache(capacity)
        self.pool = self.cache.blocks
        self._runner = runner
        self._capacity = capacity
        self._costs = costs
        self._states: dict[Sequence, _DraftState] = {}
        self._chance_sum = _PRIOR_CHANCE
        self._chance_weight = 1.0

    def propose(self, proposals: list[Proposal], token_s: float) -> None:
        active = [each for each in proposals if not each.chances or each.chances[0] < _GOOD_ENOUGH]
        if not self._step_pays(active, token_s, first_draft=True):
            return
        active = self._catch_up(active)
        while self._step_pays(active, token_s):
            active = self._run_step([(each, each.tokens[-1:]) for each in active])

    def forget(self, sequence: Sequence) -> None:
        if state := self._states.pop(sequence, None):
            self._keep_accepted_drafts(sequence, state)
            state.table.release()
            self.cache.forget(sequence)
        self.pool.drain_events()  # no router follows this pool

    def reset(self, tenant: str | None, running: Collection[Sequence]) -> None:
        self.cache.clear(tenant)

    def _step_pays(
        self, proposals: list[Proposal], token_s: float, first_draft: bool = False
    ) -> bool:
        """Return whether one more draft for each proposal should save more time than it takes."""
        if not proposals:
            return False
        usual_chance = self._chance_sum / self._chance_weight
        gained_tokens = 0.0
        for proposal in proposals:
            chance = usual_chance if first_draft else usual_chance * proposal.chance
            gained_tokens += max(0.0, chance - proposal.min_chance)
        context_tokens = sum(len(each.sequence.tokens) for each in proposals)
        work = StepWork(len(proposals), len(proposals), 0, context_tokens)
        return gained_tokens * token_s > self._costs.seconds(work)

    def _catch_up(self, proposals: list[Proposal]) -> list[Proposal]:
        """Feed the tokens that the draft model has not seen, as far as one step allows."""
        capacity, rates = self._capacity, self._costs.rates
        budget = capacity.step_tokens
        time_left_s = _MAX_CATCH_UP_S
        feeds: list[_Feed] = []
        for proposal in proposals:
            tokens = proposal.sequence.tokens
            proposal.limit = min(proposal.limit, capacity.context_tokens - len(tokens))
            if proposal.limit > 0 and budget and len(feeds) < capacity.sequences:
                start = self._state_of(proposal).computed
                end = min(start + budget, len(tokens))
                count = max(1, prefill_tokens_within(rates, start, end, time_left_s))
                feeds.append((proposal, tokens[start : start + count].tolist()))
                budget -= count
                time_left_s -= prefill_seconds(rates, start, start + count)
        return self._run_step(feeds)

    def _state_of(self, proposal: Proposal) -> _DraftState:
        """Return the sequence's state, brought up to date or started from the prefix cache."""
        sequence = proposal.sequence
        if state := self._states.get(sequence):
            self._keep_accepted_drafts(sequence, state)
            return state
        seq_group = sequence.seq_group
        table = self.cache.table(seq_group.request.tenant.id)
        self.cache.expect(sequence, seq_group.request, seq_group.prompt_hashes)
        hashes = sequence.hashes[: (len(sequence.tokens) - 1) // self._capacity.block_size]
        table.adopt(hashes[: table.match(hashes)])
        params = replace(proposal.params, logprobs=0)
        computed = table.published * table.block_size
        state = self._states[sequence] = _DraftState(table, params, computed)
        return state

    def _keep_accepted_drafts(self, sequence: Sequence, state: _DraftState) -> None:
        """Keep the KV of the drafts that came true, and drop that of the others."""
        committed = sequence.tokens[state.computed : -1]
        for draft, token in zip(state.drafts, committed, strict=False):
            if draft != token:
                break
            state.computed += 1
        state.drafts.clear()
        hashes = sequence.seq_group.hasher.extend(sequence.hashes, sequence.tokens)
        state.table.commit(state.computed, hashes)

    def _run_step(self, feeds: list[_Feed]) -> list[Proposal]:
        """Run the draft model once. Return the proposals that got a draft and could use another."""
        chunks, sampling_requests, sampled_for = [], [], []
        for proposal, feed in feeds:
            sequence = proposal.sequence
            state = self._states[sequence]
            start = state.computed + len(state.drafts)
            feeds_draft = start >= len(sequence.tokens)
            if not state.table.reserve(start, start + len(feed), []):
                continue
            if feeds_draft and not state.table.reserve_log(len(feed)):
                continue
            state_chunk = None
            if self._capacity.states:
                state_chunk = sequence.feed_state(state.table, start, len(feed))
            chunks.append(QueryChunk(feed, start, state.table.packed, state=state_chunk))
            if feeds_draft:
                state.drafts += feed
            else:
                state.computed += len(feed)
            if state.computed == len(sequence.tokens):
                history = b""
                if state.params.sampling.penalised:
                    history = (sequence.tokens + array("i", state.drafts)).tobytes()
                request = SamplingRequest(len(chunks) - 1, state.params, history=history)
                sampling_requests.append(request)
                sampled_for.append(proposal)
        if not chunks:
            return []
        step = Step((), chunks, sampling_requests)
        started_at_s = perf_counter()
        result = self._runner.submit(step).result()
        self._costs.observe(StepWork.of(step), perf_counter() - started_at_s)
        return [each for row, each in enumerate(sampled_for) if self._add_draft(each, result, row)]

    def _add_draft(self, proposal: Proposal, result: StepResult, row: int) -> bool:
        """Add the sampled token to the proposal, and return whether another could be of use."""
        if not result.tokens[row]:
            return False
        if not self._states[proposal.sequence].drafts:
            proposal.clear()  # this model's drafts replace another drafter's
        probability = exp(result.logprobs[row][0].logprob)
        kind = _KINDS[min(9, int(10 * probability))]
        self._chance_sum = _DECAY * self._chance_sum + proposal.acceptance.chance(kind)
        self._chance_weight = _DECAY * self._chance_weight + 1
        return proposal.add(result.tokens[row][0], kind)
