"""One step's way from a plan to outputs: build, advance and commit."""

from collections.abc import Mapping

import numpy as np

from ..common.protocol.errors import RequestError
from ..common.protocol.outputs import Output, TokenLogprobs
from .drafting.speculator import Speculator
from .sampling.request_state import RequestState
from .scheduler.plan import StepPlan
from .scheduler.scheduler import Scheduler
from .sequence import Sequence, SequenceGroup
from .step import NO_DECODES, PromptLogprobsRequest, QueryChunk, SamplingRequest, Step, StepResult

_NO_DRAFTS: list[int] = []


class InFlightBatch:
    """`advance` needs the tokens that the step feeds, and `commit` those that it draws.

    So the step can advance, and the next one be scheduled, before it has ended.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        plan: StepPlan,
        searches: Mapping[SequenceGroup, RequestState],
        drafts: Mapping[Sequence, list[int]],
        drawn: np.ndarray | None,
    ) -> None:
        """`drawn` is the last step's token for each draw, or None if that step has not ended."""
        self._scheduler, self._searches, self._plan = scheduler, searches, plan
        for sequence in drafts:
            if sequence.row is not None:
                scheduler.decoding.leave(sequence)
                plan.sequences.append(sequence)
                plan.counts.append(1)
        self._rows = scheduler.decoding.samples[:]
        self._undecided: set[Sequence] = set()  # the result says how these go on
        self.step = self._build(drafts, drawn)

    @property
    def predictable(self) -> bool:
        """Whether the next step's shape is known without this one's result."""
        return not self._undecided and not self.step.scorings

    def advance(self) -> None:
        """Count the fed tokens as computed. Whatever reads their KV runs after this step."""
        scheduler, plan = self._scheduler, self._plan
        scheduler.advance_decoding()
        for sequence, count in zip(plan.sequences, plan.counts, strict=True):
            if sequence not in self._undecided or not self._searches[sequence.seq_group].draws:
                scheduler.advance(sequence, sequence.computed + count)
        for number, draw in enumerate(self.step.draws, len(self._rows)):
            if (sequence := plan.sequences[draw.span]) not in self._undecided:
                self._join(sequence, number)

    def commit(self, result: StepResult, speculator: Speculator) -> list[Output]:
        """Give each sequence its part of the result. One that has ended since gets nothing."""
        step, sequences = self.step, self._plan.sequences
        touched: dict[RequestState, None] = {}

        def take(sequence: Sequence, tokens: list[int], number: int) -> None:
            if search := self._live_search(sequence):
                touched[search] = None
                self._take(search, sequence, tokens, result.logprobs.get(number))
                speculator.observe(search, sequence, tokens)

        rows = zip(self._rows, result.decoded, strict=True)
        streamed = [sample.stream(token) for sample, token in rows]
        outputs = list(filter(None, streamed))
        for number, output in enumerate(streamed if len(outputs) < len(streamed) else ()):
            if output is None:
                token = result.decoded[number]
                take(self._rows[number].sequence, [token] if token >= 0 else [], number)
        for scoring, scores in zip(step.scorings, result.scores, strict=True):
            if search := self._live_search(sequences[scoring.span]):
                search.add_scores(scores)
        draws = zip(step.draws, result.tokens, strict=True)
        for number, (draw, tokens) in enumerate(draws, len(self._rows)):
            take(sequence := sequences[draw.span], tokens, number)
            if draw.drafts and (search := self._live_search(sequence)) and not search.output.error:
                self._join(sequence, number)
        for sequence in sequences if self._undecided else ():
            search = self._live_search(sequence)
            if search and not search.draws and sequence in self._undecided:
                search.finish_empty(self._scheduler)
                touched[search] = None
        return outputs + [search.take_output() for search in touched if search.has_output]

    def _build(self, drafts: Mapping[Sequence, list[int]], drawn: np.ndarray | None) -> Step:
        plan, decoding = self._plan, self._scheduler.decoding
        recurrent = self._scheduler.capacity.states > 0
        spans: list[QueryChunk] = []
        draws: list[SamplingRequest] = []
        scorings: list[PromptLogprobsRequest] = []
        decodes = decoding.decodes(drawn) if self._rows else NO_DECODES
        for sequence, count in zip(plan.sequences, plan.counts, strict=True):
            seq_group, start, table = sequence.seq_group, sequence.computed, sequence.table
            search, end = self._searches[seq_group], start + count
            images = seq_group.images.rows(start, end) if seq_group.images else ()
            tokens = sequence.tokens[start:end].tolist()
            if search.scoring and (scoring := search.scoring_of(start, end, len(spans))):
                scorings.append(scoring)
            if end == len(sequence.tokens):
                tokens += (own := drafts.get(sequence, _NO_DRAFTS))
                if search.draws:
                    draws.append(search.draw(sequence, len(spans), own))
                if own or not search.draws or sequence not in search.samples:
                    self._undecided.add(sequence)
            state = sequence.feed_state(table, start, len(tokens)) if recurrent else None
            spans.append(QueryChunk(tokens, start, table.packed, seq_group.adapter, images, state))
        return Step(plan.copies, spans, draws, scorings, decodes)

    def _join(self, sequence: Sequence, draw: int) -> None:
        seq_group = sequence.seq_group
        if seq_group.images:  # a row names no images, so let the last one's features go
            seq_group.images.rows(sequence.computed, sequence.computed + 1)
        self._scheduler.decoding.join(self._searches[seq_group].samples[sequence], draw)

    def _live_search(self, sequence: Sequence) -> RequestState | None:
        search = self._searches.get(seq_group := sequence.seq_group)
        return search if search and not search.closed and sequence in seq_group.sequences else None

    def _take(
        self,
        search: RequestState,
        sequence: Sequence,
        tokens: list[int],
        logprobs: list[TokenLogprobs] | None,
    ) -> None:
        try:
            search.commit(self._scheduler, sequence, tokens, logprobs)
        except RequestError as error:
            search.output.error = error
            self._scheduler.decoding.leave(sequence)
