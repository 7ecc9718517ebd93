"""From an encoder's hidden states to one row for each segment: a vector, or a score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Dense:
    weight: Tensor
    bias: Tensor | None
    activation: Callable[[Tensor], Tensor]

    def __call__(self, rows: Tensor) -> Tensor:
        return self.activation(F.linear(rows, self.weight, self.bias))


def normalize(rows: Tensor) -> Tensor:
    return F.normalize(rows, dim=1)


def _reduce(hidden: Tensor, starts: Tensor, mode: str = "sum") -> Tensor:
    """Goes through each segment in order, so its neighbours cannot change the rounding."""
    rows = torch.arange(len(hidden), dtype=starts.dtype, device=starts.device)
    return F.embedding_bag(rows, hidden.float(), starts[:-1], mode=mode)


def _weighted_mean(hidden: Tensor, starts: Tensor) -> Tensor:
    lengths = starts.diff()
    ranks = torch.arange(1, len(hidden) + 1, device=starts.device)
    ranks -= starts[:-1].repeat_interleave(lengths)
    return _reduce(hidden.float() * ranks[:, None], starts) / (lengths * (lengths + 1) / 2)[:, None]


POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, starts: hidden[starts[:-1]],
    "max": lambda hidden, starts: _reduce(hidden, starts, "max"),
    "mean": lambda hidden, starts: _reduce(hidden, starts) / starts.diff()[:, None],
    "mean_sqrt_len_tokens": lambda hidden, starts: (
        _reduce(hidden, starts) / starts.diff()[:, None].sqrt()
    ),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda hidden, starts: hidden[starts[1:] - 1],
}


@dataclass(frozen=True)
class Head:
    poolings: Sequence[str]  # their results are concatenated
    steps: Sequence[Callable[[Tensor], Tensor]]
    dimensions: int

    @property
    def first_only(self) -> bool:
        return list(self.poolings) == ["cls"]

    @property
    def normalizes(self) -> bool:
        return bool(self.steps) and self.steps[-1] is normalize

    def __call__(self, hidden: Tensor, starts: Tensor) -> Tensor:
        """Float32 rows on the host. With `first_only`, `hidden` holds just those tokens."""
        if not self.first_only:
            starts = starts.to(hidden.device)
            hidden = torch.cat([POOLINGS[name](hidden, starts) for name in self.poolings], 1)
        # torch rounds differently for different batch shapes; in float64, too finely to show.
        rows = hidden.cpu().double()
        for step in self.steps:
            rows = step(rows)
        return rows.float()
