"""Builds the runner's step from a plan, and turns the step's result into outputs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count, repeat
from typing import cast

import numpy as np

from ..common.protocol.errors import RequestError
from ..common.protocol.outputs import Output, TokenLogprobs
from .drafting.speculator import Speculator
from .runner import PendingDrafts, PendingStep
from .sampling.beams import BeamSearch
from .sampling.request_state import RequestState
from .sampling.sample import Sample
from .scheduler.drafts_in_flight import settle
from .scheduler.plan import StepPlan
from .scheduler.scheduler import Scheduler
from .sequence import Sequence, SequenceGroup
from .step import (
    NO_DECODES,
    Constraints,
    PromptLogprobsRequest,
    QueryChunk,
    SamplingRequest,
    Step,
    StepResult,
)


class InFlightBatch:
    """One step from its submission to its commit.

    `advance` needs only the tokens that the step feeds, while `commit` needs those that it samples.
    So the step can be advanced, and the next one scheduled, before the device has finished it.

    A "result index" is a position in `StepResult.tokens`: the decoding rows come first, and then
    the sampling requests of the chunks.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        plan: StepPlan,
        states: Mapping[SequenceGroup, RequestState],
        last_tokens: np.ndarray | None,
    ) -> None:
        """`last_tokens` is the last step's tokens by result index, or None while it still runs."""
        self.advanced = False
        self.finished_ids: list[str] = []  # the requests that `commit` found to have ended
        self._scheduler = scheduler
        self._plan = plan
        self._states = states
        self._samples: list[Sample | None] = list(scheduler.decoding.samples)  # None for a beam
        # The result index of each sequence whose chunk is sampled from, or that has a proposal.
        self._result_index = {each: each.row for each in plan.drafts if each.row is not None}
        # For each request, its sequences whose chunks reach their last token.
        self._caught_up: defaultdict[RequestState, list[Sequence]] = defaultdict(list)
        self.step = self._build_step(last_tokens)
        # Whether the next step's shape is known without this step's result.
        self.predictable = (
            (plan.drafts_overlap or not any(plan.drafts.values()))
            and not self.step.prompt_logprobs_requests
            and all(state.predictable for state in self._caught_up)
        )

    @property
    def head_s(self) -> float:
        """How much of the step's time should go to the head's drafts."""
        return self._plan.head_s

    def constraints(self, pending: PendingStep) -> Constraints:
        """Return the constraints of a step that was built without, once its inputs are known."""
        plan, unseen = self._plan, {}
        if plan.head_drafted:
            drafts = cast(PendingDrafts, pending).drafts()
            unseen = dict(zip(plan.head_drafted, drafts, strict=True))
        return self._scheduler.decoding.constraints(plan.drafts, unseen)

    def advance(self) -> None:
        """Count the fed tokens as computed, and give each caught-up sample a decoding row."""
        self.advanced = True
        self._scheduler.advance(self._plan)
        if self._plan.drafts_overlap:
            for sequence, drafts in self._plan.drafts.items():
                sequence.unsettled = len(drafts)
        for index in range(len(self.step.decodes), len(self._samples)):
            if sample := self._samples[index]:
                self._scheduler.start_decoding(sample, index)

    def commit(self, result: StepResult, speculator: Speculator) -> list[Output]:
        """Return one output for each request with something new. One that has ended gets none."""
        outputs: dict[str, Output] = {}
        drafted = [self._samples[self._result_index[each]] for each in self._plan.drafts]
        open_samples = [sample for sample in drafted if sample and not sample.closed]
        finished = self._commit_tokens(result, outputs)
        self._commit_drafts(open_samples, result, outputs, speculator)
        for sample in finished:
            self._scheduler.free(sample.sequence)
            if not sample.sequence.seq_group.sequences:
                self._finish(outputs[sample.request_id])
        for request, logprobs in zip(
            self.step.prompt_logprobs_requests, result.prompt_logprobs, strict=True
        ):
            if state := self._open_state(self._plan.sequences[request.chunk_index]):
                state.add_prompt_logprobs(logprobs)
        for state, sequences in self._caught_up.items():
            if not state.closed:
                self._end_step(state, sequences, result, outputs)
        return list(outputs.values())

    def _build_step(self, last_tokens: np.ndarray | None) -> Step:
        plan, decoding = self._plan, self._scheduler.decoding
        is_recurrent = self._scheduler.capacity.states > 0
        decodes = NO_DECODES
        if decoding:
            decodes = decoding.build_rows(last_tokens, plan.drafts, plan.head_drafted)
        chunks: list[QueryChunk] = []
        sampling_requests: list[SamplingRequest] = []
        logprobs_requests: list[PromptLogprobsRequest] = []
        for sequence, num_tokens in zip(plan.sequences, plan.counts, strict=True):
            seq_group, table = sequence.seq_group, sequence.table
            state = self._states[seq_group]
            start, end = sequence.computed, sequence.computed + num_tokens
            images = seq_group.images.rows(start, end) if seq_group.images else ()
            tokens = sequence.tokens[start:end].tolist()
            if state.needs_prompt_logprobs:
                logprobs_request = state.prompt_logprobs_request(start, end, len(chunks))
                if logprobs_request:
                    logprobs_requests.append(logprobs_request)
            if end == len(sequence.tokens):
                self._caught_up[state].append(sequence)
                if state.generates:
                    drafts = plan.drafts.get(sequence, [])
                    tokens += drafts
                    sampling_requests.append(state.sampling_request(sequence, len(chunks), drafts))
                    self._result_index[sequence] = len(self._samples)
                    self._samples.append(state.samples.get(sequence))
            state_chunk = sequence.feed_state(table, start, len(tokens)) if is_recurrent else None
            shift = seq_group.rotary_shift(start) if seq_group.request.media else 0
            chunks.append(
                QueryChunk(
                    tokens, start, table.packed, seq_group.adapter, images, state_chunk, shift
                )
            )
        return Step(plan.copies, chunks, sampling_requests, logprobs_requests, decodes)

    def _commit_tokens(self, result: StepResult, outputs: dict[str, Output]) -> list[Sample]:
        """Give every sample its tokens, and return the samples that finished.

        This loop runs for every row of every step, so it does as little as it can.
        """
        finished: list[Sample] = []
        all_logprobs: Iterator[list[TokenLogprobs] | None] = repeat(None)
        if result.logprobs:
            all_logprobs = map(result.logprobs.get, count())
        for sample, tokens, logprobs in zip(
            self._samples, result.tokens, all_logprobs, strict=False
        ):
            if sample is None or sample.closed:
                continue
            request_id = sample.request_id
            try:
                delta = sample.commit(tokens, logprobs)
            except RequestError as error:
                sample.closed = True
                self._finish(outputs.setdefault(request_id, Output(request_id)), error)
                continue
            if request_id in outputs:
                outputs[request_id].deltas.append(delta)
            else:
                outputs[request_id] = Output(request_id, [delta])
            if sample.closed:
                finished.append(sample)
        return finished

    def _commit_drafts(
        self,
        samples: list[Sample],
        result: StepResult,
        outputs: dict[str, Output],
        speculator: Speculator,
    ) -> None:
        """Advance each sample past its accepted drafts, and tell the speculator of them."""
        plan, scheduler = self._plan, self._scheduler
        head_drafted = set(plan.head_drafted)
        for sample in samples:
            sequence, output = sample.sequence, outputs[sample.request_id]
            drafts, emitted = plan.drafts[sequence], result.tokens[self._result_index[sequence]]
            sequence.unsettled = 0
            if drafts and output.error is None:
                if plan.drafts_overlap:
                    settle(scheduler, sequence)
                else:
                    scheduler.advance_to(sequence, len(sequence.tokens) - 1)
            if sequence in head_drafted:
                speculator.observe_unseen(sample, emitted, len(drafts))
            else:
                speculator.observe(sequence, emitted, output)

    def _end_step(
        self,
        state: RequestState,
        sequences: list[Sequence],
        result: StepResult,
        outputs: dict[str, Output],
    ) -> None:
        """Let a request with caught-up chunks select its beams, or send its first output."""
        request_id = state.request.id
        output = outputs.get(request_id) or Output(request_id)
        if not state.generates:
            state.finish_without_tokens(output, self._scheduler.branch)
        elif isinstance(state, BeamSearch):
            logprobs = {each: result.logprobs.get(self._result_index[each]) for each in sequences}
            try:
                state.extend_beams(logprobs, output, self._scheduler.branch)
            except RequestError as error:
                self._finish(output, error)
        if not state.seq_group.sequences:
            self._finish(output)
        output.prefill = state.take_prefill_report()
        if output.deltas or output.error or output.prefill:
            outputs[request_id] = output

    def _finish(self, output: Output, error: RequestError | None = None) -> None:
        output.finished = True
        output.error = error or output.error
        self.finished_ids.append(output.request_id)

    def _open_state(self, sequence: Sequence) -> RequestState | None:
        """Return the state of the sequence's request, unless that has been cancelled."""
        state = self._states.get(sequence.seq_group)
        return None if state is None or state.closed else state
