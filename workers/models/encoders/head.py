"""Turns an encoder's hidden states into embeddings or logits, for each segment or token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Segments

Step = Callable[[Tensor], Tensor]  # it takes rows in float64, and treats each by itself


def identity(rows: Tensor) -> Tensor:
    return rows


def softmax(rows: Tensor) -> Tensor:
    return rows.softmax(1)


@dataclass(frozen=True)
class Dense:
    """A linear layer and its activation."""

    weight: Tensor
    bias: Tensor | None
    activation: Step = identity

    def __call__(self, rows: Tensor) -> Tensor:
        return self.activation(F.linear(rows, self.weight, self.bias))


def normalize(rows: Tensor) -> Tensor:
    return F.normalize(rows, dim=1)


def _reduce(hidden: Tensor, starts: Tensor, mode: str = "sum") -> Tensor:
    """Sum each segment's rows, or take their maximum.

    `embedding_bag` goes through each segment in order, so other segments cannot change the
    rounding.
    """
    rows = torch.arange(len(hidden), dtype=starts.dtype, device=starts.device)
    return F.embedding_bag(rows, hidden.float(), starts[:-1], mode=mode)


def _weighted_mean(hidden: Tensor, starts: Tensor) -> Tensor:
    """Return each segment's mean, with its n-th token weighted by n."""
    lengths = starts.diff()
    weights = torch.arange(1, len(hidden) + 1, device=starts.device)
    weights -= starts[:-1].repeat_interleave(lengths)
    return (
        _reduce(hidden.float() * weights[:, None], starts) / (lengths * (lengths + 1) / 2)[:, None]
    )


# Each takes hidden states [tokens, hidden size] and starts [segments + 1], and returns [segments,
# hidden size]. The names are those of sentence-transformers.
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
    """Pools each segment's hidden states, and passes the result through `steps`."""

    poolings: Sequence[str]  # their results are concatenated
    steps: Sequence[Step]  # Dense layers and norms, up to the logits or the unnormalized vector
    dimensions: int  # the width of the output
    # If given, "lasttoken" is the last token that is not this one, as in transformers' classifiers.
    pad_token_id: int | None = None

    @property
    def first_only(self) -> bool:
        """Whether pooling reads only the first token of each segment."""
        return list(self.poolings) == ["cls"]

    def pool(self, hidden: Tensor, segments: Segments) -> Tensor:
        """Return a row for each segment, given one for each token."""
        if self.pad_token_id is not None:
            positions = segments.positions.where(segments.tokens != self.pad_token_id, 0)
            last = _reduce(positions[:, None], segments.starts, "max")[:, 0].int()
            return hidden[(segments.starts[:-1] + last).to(hidden.device)]
        starts = segments.starts.to(hidden.device)
        return torch.cat([POOLINGS[name](hidden, starts) for name in self.poolings], 1)

    def __call__(self, rows: Tensor) -> Tensor:
        """Pass pooled rows, or tokens' rows, through the steps. The result is on the host."""
        # torch rounds differently for different batch shapes. In float64 the difference is too
        # small to show in a float32 result.
        rows = rows.cpu().double()
        for step in self.steps:
            rows = step(rows)
        return rows
