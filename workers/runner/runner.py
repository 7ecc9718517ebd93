"""Runs a step on a decoder."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from ..engine.step import MAX_STEP_DRAFTS, Result, Scoring, Step
from ..models.decoder import Decoder
from ..protocol.card import Capacity
from ..protocol.outputs import TokenLogprobs
from ..protocol.requests import Request
from .extras import Extras
from .inputs import Inputs
from .replay import Buckets, Replays
from .sampler import Sampler


class ModelRunner:
    def __init__(
        self, decoder: Decoder, capacity: Capacity, extras: Extras, buckets: Buckets | None = None
    ) -> None:
        self.decoder, self.capacity, self.extras = decoder, capacity, extras
        kernels, vocabulary = decoder.kernels, decoder.model.vocabulary
        draws = min(capacity.step_tokens, capacity.sequences + MAX_STEP_DRAFTS)
        self.cache = decoder.allocate_cache(capacity.blocks, capacity.block_size)
        self.logits = torch.empty(draws, vocabulary, dtype=torch.float32, device=kernels.device)
        self.sampler = Sampler(kernels, capacity.sequences, draws, vocabulary)
        self.inputs = Inputs(capacity, kernels.device)
        self.replays = Replays(decoder, self.inputs, self.cache, capacity, buckets)

    def prepare(self, request: Request) -> object:
        return self.extras.prepare(request)

    def resident_adapters(self) -> frozenset[bytes]:
        return self.extras.resident_adapters()

    def run(self, step: Step) -> Result:
        starts, states = self._forward(step)
        if step.draws:
            tokens, logprobs = self.sampler.sample(self._logits(states), step.draws, step.spans)
        else:
            tokens, logprobs = [], {}
            self.sampler.wait()
        return Result(tokens, logprobs, [self._score(s, starts[s.span]) for s in step.scorings])

    def _forward(self, step: Step) -> tuple[list[int], Tensor]:
        """Return where each span starts, and the final states of the rows that are drawn from."""
        decoder, staging = self.decoder, self.inputs.staging
        adapters = self.extras.adapter_slots(step.spans)
        tokens = sum([len(span.tokens) for span in step.spans])
        shape = self.replays.fit(tokens, len(step.spans), adapters is not None)
        starts = self.inputs.fill(step.spans, shape, adapters).tolist()
        drawn = len(step.draws) + sum([draw.drafts for draw in step.draws])
        if drawn < tokens:
            staging.write("rows", _drawn_rows(step, starts))
        if step.copies:
            staging.write("copies", list(chain.from_iterable(step.copies)))
        staging.upload()

        if step.copies:
            pairs = staging.device["copies"][: 2 * len(step.copies)].view(-1, 2)
            decoder.kernels.copy_blocks(self.cache, pairs)
        batch, run_layers = self.replays.prepare(shape)
        decoder.embed(batch.tokens)
        self.extras.overwrite_embeddings(step.spans, starts, decoder.residual)
        run_layers()
        if drawn < tokens:
            return starts, decoder.hidden.index_select(0, staging.device["rows"][:drawn])
        return starts, decoder.hidden[:tokens]

    def _logits(self, states: Tensor) -> Tensor:
        logits = self.logits[: len(states)]
        self.decoder.logits(states, logits)
        return logits

    def _score(self, scoring: Scoring, start: int) -> list[TokenLogprobs]:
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
    return [row for end, drafts in ends for row in range(end - drafts - 1, end)]
