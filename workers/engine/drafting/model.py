"""Drafts from a smaller model, which has a paged cache of its own and shares the target's noise."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass, field
from math import exp
from time import perf_counter

from msgspec.structs import replace

from ...cache.cache import make_cache
from ...cache.table import BlockTable
from ...common.protocol.worker_info import Capacity
from ..runner import Runner
from ..scheduler.chunk_sizing import prefill_seconds, tokens_within
from ..sequence import Sequence
from ..step import QueryChunk, SamplerParams, SamplingRequest, Step, StepResult
from ..step_costs import StepCosts, StepWork
from .drafter import DraftKind, Proposal

_CONFIDENCES = tuple(DraftKind(("model", tenth), 0.3 + 0.07 * tenth) for tenth in range(10))
_UNSEEN = DraftKind("model", 0.7)  # a draft whose confidence is not known yet
_GOOD_ENOUGH = 0.7  # a first draft this likely, from another drafter, is left alone
_LONGEST_CATCH_UP_S = 2.0  # in one step, or on a slow device it would pass for a stall


@dataclass(slots=True)
class _DraftState:
    """What the draft model has computed of one sequence."""

    table: BlockTable
    params: SamplerParams
    computed: int = 0  # of the sequence's committed tokens
    drafts: list[int] = field(default_factory=list)  # drafts whose KV follows those


class ModelDrafter:
    """Its KV catches up only when it is asked to draft, so an unused drafter costs nothing."""

    def __init__(self, runner: Runner, capacity: Capacity, costs: StepCosts) -> None:
        self.cache = make_cache(capacity)
        self.pool = self.cache.blocks
        self._runner, self._capacity, self._costs = runner, capacity, costs
        self._states: dict[Sequence, _DraftState] = {}
        self._accepted, self._judged = _UNSEEN.prior, 1.0

    def propose(self, proposals: list[Proposal], token_s: float) -> None:
        active = [p for p in proposals if not p.chances or p.chances[0] < _GOOD_ENOUGH]
        if not self._pays(active, token_s, fresh=True):
            return
        active = self._catch_up(active)
        while self._pays(active, token_s):
            active = self._run([(p, p.tokens[-1:]) for p in active])

    def forget(self, sequence: Sequence) -> None:
        if state := self._states.pop(sequence, None):
            self._settle(sequence, state)
            state.table.release()
            self.cache.forget(sequence)
        self.pool.drain_events()  # nobody follows this pool

    def reset(self, tenant: str | None, running: Collection[Sequence]) -> None:
        self.cache.clear(tenant)

    def _pays(self, proposals: list[Proposal], token_s: float, fresh: bool = False) -> bool:
        """Whether one more draft for each is expected to save more than a step here costs."""
        usual = self._accepted / self._judged
        gain = sum(max(0.0, (1.0 if fresh else p.chance) * usual - p.floor) for p in proposals)
        count, context = len(proposals), sum(len(p.sequence.tokens) for p in proposals)
        return count > 0 and gain * token_s > self._costs.seconds(
            StepWork(count, count, 0, context)
        )

    def _catch_up(self, proposals: list[Proposal]) -> list[Proposal]:
        budget, left_s = self._capacity.step_tokens, _LONGEST_CATCH_UP_S
        feeds: list[tuple[Proposal, list[int]]] = []
        for proposal in proposals:
            tokens = proposal.sequence.tokens
            proposal.limit = min(proposal.limit, self._capacity.context_tokens - len(tokens))
            if proposal.limit > 0 and budget and len(feeds) < self._capacity.sequences:
                state = self._state_of(proposal)
                start, rates = state.computed, self._costs.rates
                count = max(
                    1, tokens_within(left_s, start, min(budget, len(tokens) - start), rates)
                )
                feeds.append((proposal, tokens[start : start + count].tolist()))
                budget -= count
                left_s -= prefill_seconds(start, count, rates)
        return self._run(feeds)

    def _state_of(self, proposal: Proposal) -> _DraftState:
        sequence, capacity = proposal.sequence, self._capacity
        if state := self._states.get(sequence):
            self._settle(sequence, state)
            return state
        seq_group = sequence.seq_group
        table = self.cache.table(seq_group.request.tenant.id)
        self.cache.expect(sequence, seq_group.request, seq_group.prompt_hashes)
        hashes = sequence.hashes[: (len(sequence.tokens) - 1) // capacity.block_size]
        table.adopt(hashes[: table.match(hashes)])
        params = replace(proposal.params, logprobs=0)
        computed = table.published * table.block_size
        state = self._states[sequence] = _DraftState(table, params, computed)
        return state

    def _settle(self, sequence: Sequence, state: _DraftState) -> None:
        """Keep the KV of the drafts that came true."""
        committed = sequence.tokens[state.computed : -1]
        for draft, token in zip(state.drafts, committed, strict=False):
            if draft != token:
                break
            state.computed += 1
        state.drafts.clear()
        hashes = sequence.seq_group.hasher.extend(sequence.hashes, sequence.tokens)
        state.table.commit(state.computed, hashes)

    def _run(self, feeds: list[tuple[Proposal, list[int]]]) -> list[Proposal]:
        """Feed one step. Return the proposals that got a draft and could use another."""
        spans, draws, drawing = [], [], []
        for proposal, feed in feeds:
            state, tokens = self._states[proposal.sequence], proposal.sequence.tokens
            start = state.computed + len(state.drafts)
            if not state.table.reserve(start, start + len(feed), []):
                continue
            if start >= len(tokens) and not state.table.reserve_log(len(feed)):
                continue
            span = QueryChunk(feed, start, state.table.packed)
            if self._capacity.states:
                span = replace(
                    span, state=proposal.sequence.feed_state(state.table, start, len(feed))
                )
            spans.append(span)
            if start < len(tokens):
                state.computed += len(feed)
            else:
                state.drafts += feed
            if state.computed == len(tokens):
                history = b""
                if state.params.sampling.penalised:
                    history = (tokens + array("i", state.drafts)).tobytes()
                draws.append(SamplingRequest(len(spans) - 1, state.params, history=history))
                drawing.append(proposal)
        if not spans:
            return []
        step, started = Step((), spans, draws), perf_counter()
        result = self._runner.submit(step).result()
        self._costs.observe(StepWork.of(step), perf_counter() - started)
        return [p for row, p in enumerate(drawing) if self._take(p, result, row)]

    def _take(self, proposal: Proposal, result: StepResult, row: int) -> bool:
        if not result.tokens[row]:
            return False
        if not self._states[proposal.sequence].drafts:
            proposal.clear()
        kind = _CONFIDENCES[min(9, int(10 * exp(result.logprobs[row][0].logprob)))]
        self._accepted = 0.99 * self._accepted + proposal.acceptance.chance(kind)
        self._judged = 0.99 * self._judged + 1
        return proposal.add(result.tokens[row][0], kind)
