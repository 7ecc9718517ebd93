"""Schedules for a pipeline of stages, which has as many steps in flight as it has stages.

Every stage runs the steps in order, so a queued step's KV counts as computed, and a prompt's next
chunk can follow at once. Only a sequence that is being sampled has to wait for its step. The
decoding sequences therefore take turns, in one micro-batch for each stage.
"""

from collections import deque
from math import ceil, sqrt

import numpy as np

from ...common.protocol.events import Rates
from ...common.protocol.worker_info import Capacity
from ..sampling.sample import Sample
from ..sequence import Sequence, SequenceGroup
from .admission import AdmissionPolicy, Candidate
from .chunk_sizing import ChunkSizer
from .plan import StepPlan
from .prefill import PrefillRound
from .scheduler import Scheduler

_CHUNK_MULTIPLE = 16


class PipelineChunkSizer(ChunkSizer):
    """Also cuts the prompts into enough chunks that all stages work on them at once."""

    def __init__(self, step_tokens: int, stages: int) -> None:
        super().__init__(step_tokens)
        self._stages = stages
        self._tokens_left = step_tokens

    def spread(self, prompt_tokens: int) -> None:
        """Limit this step to its part of some prompts, which have so many tokens in all.

        In chunks of c tokens they take (prompt_tokens / c + stages - 1) steps of one stage. Small
        chunks pay a step's fixed cost too often, and large ones leave stages idle at both ends.
        """
        rates = self._rates
        best = float(self._step_tokens)
        if rates.token_s > 0:
            best = sqrt(prompt_tokens * rates.step_s / rates.token_s / (self._stages - 1))
        multiples = ceil(min(best, self._step_tokens) / _CHUNK_MULTIPLE)
        self._tokens_left = _CHUNK_MULTIPLE * max(1, multiples)

    def chunk(self, start: int, tokens: int) -> int:
        if self._tokens_left <= 0:
            return 0
        return super().chunk(start, min(tokens, self._tokens_left))

    def spend(self, start: int, tokens: int) -> None:
        super().spend(start, tokens)
        self._tokens_left -= tokens


class PipelineScheduler(Scheduler):
    """The decoding batch has rows only from `schedule` to `advance`: those of one micro-batch.

    Call `retire_step` as each step's result is committed.
    """

    chunk_sizer: PipelineChunkSizer

    def __init__(
        self, capacity: Capacity, max_adapters: int, admission: AdmissionPolicy, stages: int
    ) -> None:
        super().__init__(capacity, max_adapters, admission)
        self.chunk_sizer = PipelineChunkSizer(capacity.step_tokens, stages)
        self.row_tokens = np.zeros(0, np.int32)  # what the rows feed, by their result indices
        self._stages = stages
        self._samples: dict[Sequence, Sample] = {}  # all that decode, in the order of their turns
        self._in_flight: deque[set[SequenceGroup]] = deque()  # the requests in each step

    @property
    def last_stage_is_busy(self) -> bool:
        return bool(self._in_flight)

    def advance(self, plan: StepPlan) -> None:
        sequences = [*self.decoding.sequences, *plan.sequences]
        self._in_flight.append({sequence.seq_group for sequence in sequences})
        super().advance(plan)
        for sequence in self.decoding.sequences[::-1]:
            self.decoding.leave(sequence)

    def retire_step(self) -> None:
        """Note that the oldest step in flight has been committed."""
        self._in_flight.popleft()

    def advance_to(self, sequence: Sequence, computed: int) -> None:
        # A request may have been preempted while a step was verifying its drafts.
        if sequence.seq_group.running:
            super().advance_to(sequence, computed)

    def start_decoding(self, sample: Sample, result_index: int) -> None:
        """Have a sample take turns at the rows, from when its token has been committed."""
        self._samples[sample.sequence] = sample

    def free(self, sequence: Sequence) -> None:
        self._samples.pop(sequence, None)
        super().free(sequence)
        # If its request has been preempted meanwhile, a shorter sequence may now be the first.
        seq_group = sequence.seq_group
        for first in seq_group.sequences[:1]:
            seq_group.expected_tokens = min(seq_group.expected_tokens, len(first.tokens) - 1)

    def _choose_rows(self, rates: Rates) -> frozenset[Sequence]:
        """Give rows to one stage's share of the samples, taking those that have waited longest."""
        over_budget = super()._choose_rows(rates)
        ready = [
            sequence
            for sequence in self._samples
            if sequence.computed < len(sequence.tokens) and sequence not in over_budget
        ]
        share = ceil((len(self._samples) - len(over_budget)) / self._stages)
        share = min(max(1, share), self.capacity.step_tokens)
        for index, sequence in enumerate(ready[:share]):
            sample = self._samples[sequence] = self._samples.pop(sequence)
            super().start_decoding(sample, index)
        self.row_tokens = np.array([sequence.tokens[-1] for sequence in ready[:share]], np.int32)
        return over_budget.union(ready[share:])

    def _schedule_prefills(self, prefills: PrefillRound) -> None:
        tokens = [len(each.sequences[0].tokens) - each.expected_tokens for each in prefills.prompts]
        self.chunk_sizer.spread(sum(tokens))
        super()._schedule_prefills(prefills)

    def _admit(self, prefills: PrefillRound, candidate: Candidate, max_tokens: int) -> bool:
        # A preempted request first needs the tokens that its steps in flight are sampling.
        if any(candidate.seq_group in step for step in self._in_flight):
            return False
        return super()._admit(prefills, candidate, max_tokens)

    def _release(self, seq_group: SequenceGroup) -> None:
        for sequence in seq_group.sequences:
            self._samples.pop(sequence, None)
        super()._release(seq_group)
