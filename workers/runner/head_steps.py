"""What a step does beyond its forward pass and its sampling, if the model has a drafting head."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ...kernels.recurrent import RecurrentState
from ...kernels.sampling import SamplingMetadata
from ..engine.step import Step
from ..models.heads.attached import AttachedHead
from ..models.layers.base import ForwardBatch
from .carrying import CarriedStates, move_rows
from .head import HeadRunner
from .sampler import Sampler
from .staging import Download, Staging


class StepWithHead:
    """One step's drafts on the device. The runner calls these methods in the order written."""

    def __init__(self, step: Step, batch: ForwardBatch, sampler: Sampler) -> None:
        """Give carried rows their tokens, and move them past the drafts that were accepted."""
        decodes = step.decodes
        self._step = step
        self._batch = batch
        self._sampler = sampler
        self._accepted: Tensor | None = None
        self._states: CarriedStates | None = None
        self._fed_tokens: Download | None = None
        if not decodes.carried:
            return
        firsts = batch.pages[0].starts[: len(decodes)]
        batch.tokens[firsts], accepted = sampler.last_emitted(batch.tokens[firsts])
        if sampler.verified_drafts:
            self._accepted = accepted
            move_rows(batch, accepted, decodes.num_tokens)
            if decodes.states:
                self._states = CarriedStates(decodes, batch, accepted)

    def draft(self, head: HeadRunner, inputs: Staging) -> None:
        """Fill the placeholders. If masks have to be made for the drafts, send them to the host."""
        decodes = self._step.decodes
        if decodes.head_rows:
            head.draft_into_step(decodes, self._batch, self._accepted)
            if decodes.constraints is None:
                self._fed_tokens = inputs.download("tokens", decodes.num_tokens)

    def after_layers(self, states: RecurrentState | None) -> None:
        if states and self._states:
            self._states.copy_first_states(states.slots)

    def drafts(self) -> list[list[int]]:
        """Wait for the head, but not for the layers, and return the drafts of `head_rows`."""
        assert self._fed_tokens
        self._fed_tokens.wait()
        decodes, tokens = self._step.decodes, self._fed_tokens["tokens"]
        ends = np.frombuffer(decodes.query_lens, np.int32).cumsum().tolist()
        spans = list(pairwise([0, *ends]))
        rows = np.frombuffer(decodes.head_rows, np.int32).tolist()
        return [tokens[spans[row][0] + 1 : spans[row][1]].tolist() for row in rows]

    def correct(self, metadata: SamplingMetadata) -> None:
        """Give the sampler the true positions and drafts, in place of the host's guesses."""
        decodes = self._step.decodes
        if self._accepted is not None:
            metadata.positions[: len(decodes)].add_(self._accepted)
        if decodes.head_rows:
            judged = metadata.drafts[: decodes.num_tokens - 1]
            following = self._batch.tokens[1 : decodes.num_tokens]
            torch.where(judged >= 0, following, judged, out=judged)

    def after_sampling(self, head: AttachedHead, cache: Tensor, sampled: slice | Tensor) -> None:
        """Put the last accepted token's features in its block's tail, over a rejected draft's."""
        if not (self._sampler.verified_drafts and head.module.tail_width):
            return
        tokens, view = self._sampler.last_logit_rows(), self._sampler.kernels.indexable
        if isinstance(sampled, Tensor):
            tokens = view(sampled)[tokens]
        pages = self._batch.pages[0]
        blocks = view(pages.slots)[tokens] // pages.block_size
        view(head.tails(cache))[blocks] = view(head.features(len(pages.slots)))[tokens]
