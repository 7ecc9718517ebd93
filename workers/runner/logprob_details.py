"""What goes beyond raw logprobs: processed values, logits, ranks, masks and chosen tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ...kernels.sampling import Logprobs
from ..common.protocol.outputs import TokenLogprobs
from ..engine.step import SamplerParams

_RAW = "raw_logprobs"


def ranks_of(scores: Tensor, tokens: Tensor) -> Tensor:
    """Return each row's token's place, from 1. As in vLLM, it comes after all its equals."""
    own = scores.gather(1, tokens.clamp(min=0).long()[:, None])
    if scores.is_cpu:  # NumPy counts a row several times faster than torch sums it.
        rows = zip(scores.numpy(), own.numpy(), strict=True)
        return torch.tensor([np.count_nonzero(row >= score) for row, score in rows])
    return (scores >= own).sum(1)


class LogprobDetails:
    """The details of one step. They are taken from its logits before the next step reuses those."""

    processed: Tensor  # what `Kernels.process_logits` wrote, if `needs_processing`

    def __init__(self, params: Sequence[SamplerParams], starts: np.ndarray) -> None:
        self._params = params
        self._starts = starts
        self._processed_rows = self._rows(lambda mode: mode.startswith("processed"))
        self._raw_rows = self._rows(lambda mode: mode.startswith("raw"))
        self._logit_rows = self._rows(lambda mode: mode.endswith("logits"))
        self._wants_masks = any(each.sampling.reports_mask for each in params)
        self._wants_ranks = any(each.sampling.reports_ranks for each in params)
        self._ranks: Tensor | None = None
        self._masks: Tensor | None = None
        # By sequence: in each row, its sampled token's score and then its `logprob_token_ids`'.
        self._listed_scores: dict[int, Tensor] = {}

    @classmethod
    def wanted(cls, params: Sequence[SamplerParams], starts: np.ndarray) -> Self | None:
        """Return the details of a step, or None if its sequences want raw logprobs at most."""
        for each in params:
            sampling = each.sampling
            is_plain = sampling.logprobs_mode == _RAW and not sampling.reports_ranks
            if each.logprobs >= 0 and (
                sampling.reports_mask or sampling.logprob_token_ids or not is_plain
            ):
                return cls(params, starts)
        return None

    @property
    def needs_processing(self) -> bool:
        return bool(self._processed_rows) or self._wants_masks

    def choose_scores(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Return raw or processed logits for each row, as its mode says. Note ranks and masks."""
        scores = logits
        if self._wants_masks:
            self._masks = self.processed > -math.inf
        if self._processed_rows:
            scores = self.processed
            if self._raw_rows:
                scores[self._raw_rows] = logits[self._raw_rows]
        if self._wants_ranks:
            self._ranks = ranks_of(scores, tokens)
        for index, params in enumerate(self._params):
            if params.logprobs >= 0 and (ids := params.sampling.logprob_token_ids):
                rows = slice(*self._starts[index : index + 2].tolist())
                # A row after a rejected draft holds any id, and is never read.
                sampled = tokens[rows].clamp(0, scores.shape[1] - 1).long()[:, None]
                listed = torch.tensor(ids, device=scores.device).expand(len(sampled), -1)
                self._listed_scores[index] = scores[rows].gather(1, torch.cat([sampled, listed], 1))
        return scores

    def write_logits(self, scores: Tensor, tokens: Tensor, out: Logprobs) -> None:
        """Replace the logprobs in `out` by logits, in the rows whose mode asks for those."""
        if self._logit_rows:
            rows = torch.tensor(self._logit_rows, device=scores.device)
            last = scores.shape[1] - 1  # Entries that nobody asked for hold any id.
            out.chosen[rows] = scores[rows, tokens[rows].clamp(0, last)]
            out.top_values[rows] = scores[rows[:, None], out.top_tokens[rows].clamp(0, last)]

    def add_to(
        self, logprobs: dict[int, list[TokenLogprobs]], rows: Sequence[slice], tokens: np.ndarray
    ) -> None:
        """Add the ranks, masks and listed tokens to the entries of the sequences that want them."""
        ranks = [] if self._ranks is None else self._ranks.tolist()
        masks = None if self._masks is None else self._masks.cpu().numpy()
        for index, entries in logprobs.items():
            params = self._params[index]
            if index in self._listed_scores:
                ids = params.sampling.logprob_token_ids
                scores = self._listed_scores[index].tolist()
                entries[:] = [
                    _with_listed(entry, ids, row)
                    for entry, row in zip(entries, scores, strict=False)
                ]
            for offset, row in enumerate(range(rows[index].start, rows[index].stop)):
                if params.sampling.reports_ranks:
                    entries[offset] = entries[offset]._replace(rank=ranks[row])
                if masks is not None and params.sampling.reports_mask:
                    kept = masks[row].nonzero()[0] if params.temperature else tokens[row : row + 1]
                    entries[offset] = entries[offset]._replace(sampling_mask=tuple(kept.tolist()))

    def _rows(self, has_mode: Callable[[str], bool]) -> list[int]:
        """Return the logits rows of the sequences that want logprobs, in a mode that passes."""
        starts = self._starts.tolist()
        return [
            row
            for index, params in enumerate(self._params)
            if params.logprobs >= 0 and has_mode(params.sampling.logprobs_mode)
            for row in range(starts[index], starts[index + 1])
        ]


def _with_listed(entry: TokenLogprobs, ids: Sequence[int], scores: list[float]) -> TokenLogprobs:
    """Make `ids` the entry's alternatives. Two logprobs of a row differ as their logits do."""
    sampled, *listed = scores
    values = [entry.logprob + (score - sampled) for score in listed]
    return entry._replace(top=tuple(zip(ids, values, strict=True)))
