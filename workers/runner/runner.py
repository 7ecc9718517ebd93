"""Runs a step on a decoder."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.protocol.errors import InvalidRequest
from ..common.protocol.outputs import TokenLogprobs
from ..common.protocol.requests import Request
from ..common.protocol.worker_info import Capacity
from ..engine.step import MAX_STEP_DRAFTS, Constraints, PromptLogprobsRequest, Step, StepResult
from ..models.decoder import Decoder
from ..models.lora import AdapterWeights
from .adapters import Adapters
from .images import HeldFeatures, ImageEncoder, RequestImages
from .inputs import Inputs
from .recurrent import copy_last_states, state_chunks
from .replay import Buckets, Replays
from .sampler import Sampled, Sampler

Scorer = Callable[[], list[TokenLogprobs]]


class RequestResources(NamedTuple):
    adapter: AdapterWeights | None
    images: RequestImages | None


class StepFuture:
    """Reads back on the thread that asks, so that no token waits for a hand-over."""

    sampled: Sampled  # set once the step has its constraints

    def __init__(self, step: Step, logits: Tensor, scorers: list[Scorer]) -> None:
        self.step, self.logits, self.scorers = step, logits, scorers
        self._result: StepResult | None = None

    def result(self) -> StepResult:
        if self._result is None:
            self._result = self.sampled.read(len(self.step.decodes))
            self._result.scores.extend(score() for score in self.scorers)
            self.scorers = []
        return self._result


class ModelRunner:
    def __init__(
        self,
        decoder: Decoder,
        capacity: Capacity,
        buckets: Buckets | None = None,
        adapters: Adapters | None = None,
        images: HeldFeatures | None = None,
    ) -> None:
        self.decoder, self.capacity = decoder, capacity
        self.adapters, self.images = adapters, images
        self.asynchronous = decoder.kernels.device.type != "cpu"
        self._last: StepFuture | None = None
        kernels, vocabulary = decoder.kernels, decoder.model.vocabulary
        draws = min(capacity.step_tokens, capacity.sequences + MAX_STEP_DRAFTS)
        self.cache = decoder.allocate_cache(capacity.blocks, capacity.block_size)
        self.states = None
        if capacity.states:
            self.states = decoder.allocate_states(capacity.states, capacity.log_rows)
        self.logits = torch.empty(draws, vocabulary, dtype=torch.float32, device=kernels.device)
        self.sampler = Sampler(kernels, capacity.sequences, draws, vocabulary)
        self.inputs = Inputs(capacity, kernels.device)
        run_layers = partial(decoder.run_layers, cache=self.cache, memory=self.states)
        self.replays = Replays(decoder, self.inputs, run_layers, capacity, buckets)

    def prepare(self, request: Request) -> RequestResources:
        adapter = images = None
        if request.adapter:
            if not self.adapters:
                raise InvalidRequest("This model serves no LoRA adapters.", "model")
            adapter = self.adapters.load(request.adapter)
        if request.media:
            if not isinstance(self.images, ImageEncoder):
                raise InvalidRequest("This model takes no images.", "messages")
            images = RequestImages(self.images, request)
        return RequestResources(adapter, images)

    def resident_adapters(self) -> frozenset[bytes]:
        return self.adapters.resident if self.adapters else frozenset()

    def forget_images(self) -> None:
        if self.images:
            self.images.clear_cache()

    def submit(self, step: Step) -> StepFuture:
        """Launch a step. A GPU only queues the launches; the CPU has run them on return."""
        if self._last and self._last.scorers:
            self._last.result()  # they read the states that this step overwrites
        starts, states = self._forward(step)
        scorers: list[Scorer] = [partial(self._score, s, starts[s.span]) for s in step.scorings]
        self._last = StepFuture(step, self._logits(states), scorers)
        if step.decodes.constraints is not None:
            self.constrain(step.decodes.constraints)
        return self._last

    def constrain(self, constraints: Constraints) -> None:
        assert self._last
        self._last.sampled = self.sampler.launch(self._last.logits, self._last.step, constraints)

    def _forward(self, step: Step) -> tuple[list[int], Tensor]:
        """Return where each span starts, and the final states of the rows that are drawn from."""
        decoder, staging, decodes = self.decoder, self.inputs.staging, step.decodes
        adapters = None
        if self.adapters:
            adapters = self.adapters.slots([*decodes.adapters, *[s.adapter for s in step.spans]])
        tokens = len(decodes) + sum([len(span.tokens) for span in step.spans])
        shape = self.replays.fit(tokens, len(decodes) + len(step.spans), adapters is not None)
        cuts = self.inputs.fill(step.spans, shape, adapters, decodes)
        starts = cuts[len(decodes) :][: len(step.spans) + 1].tolist()
        drawn = len(decodes) + sum([1 + draw.drafts for draw in step.draws])
        if drawn < tokens:
            staging.write("rows", _drawn_rows(step, starts))
        if step.copies:
            staging.write("copies", list(chain.from_iterable(step.copies)))
        staging.upload()

        if decodes.carried:
            self.sampler.carry(staging.device["tokens"][: len(decodes)])
        if step.copies and decoder.layout.depth:
            pairs = staging.device["copies"][: 2 * len(step.copies)].view(-1, 2)
            decoder.kernels.copy_blocks(self.cache, pairs)
        batch, run_layers = self.replays.prepare(shape)
        decoder.embed(batch.tokens)
        if self.images:
            for span, start in zip(step.spans, starts, strict=False):
                for rows in span.images:
                    self.images.overwrite(rows, decoder.residual[start:])
        run_layers()
        if self.states:
            copy_last_states(state_chunks(decodes, step.spans), cuts, self.states.slots)
        if drawn < tokens:
            return starts, decoder.hidden.index_select(0, staging.device["rows"][:drawn])
        return starts, decoder.hidden[:tokens]

    def _logits(self, states: Tensor) -> Tensor:
        logits = self.logits[: (rows := states.shape[0])]
        if rows:
            self.decoder.logits(states, logits)
        return logits

    def _score(self, scoring: PromptLogprobsRequest, start: int) -> list[TokenLogprobs]:
        """A few rows at a time, so that a long prompt needs no more memory than a step's draws."""
        states = self.decoder.hidden[start + scoring.offset :][: len(scoring.targets)]
        scores = []
        for at in range(0, len(states), len(self.logits)):
            rows = slice(at, at + len(self.logits))
            logits = self._logits(states[rows])
            scores += self.sampler.score(logits, scoring.targets[rows], scoring.logprobs)
        return scores


def _drawn_rows(step: Step, starts: Sequence[int]) -> list[int]:
    ends = [(starts[draw.span + 1], draw.drafts) for draw in step.draws]
    rows = [row for end, drafts in ends for row in range(end - drafts - 1, end)]
    return [*range(len(step.decodes)), *rows]
