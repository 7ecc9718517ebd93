"""The interface that each family of encoders implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ....kernels.interface import Kernels
from ..checkpoint import Checkpoint, ModelError


@dataclass(frozen=True)
class Segments:
    """A batch of inputs, called segments, laid end to end with no padding.

    The tensors are int32, on the host.
    """

    tokens: Tensor  # [tokens]
    starts: Tensor  # [segments + 1] where each segment begins, and where the last one ends
    type_starts: Tensor  # [segments] the offset from which a segment's tokens have type 1

    @property
    def segment_start_of_token(self) -> Tensor:
        """`[tokens]`: the index at which each token's segment begins."""
        return self.starts[:-1].repeat_interleave(self.starts.diff())

    @property
    def segment_length_of_token(self) -> Tensor:
        """`[tokens]`: the length of each token's segment."""
        lengths = self.starts.diff()
        return lengths.repeat_interleave(lengths)

    @property
    def positions(self) -> Tensor:
        """`[tokens]`: each token's position within its segment."""
        return torch.arange(len(self.tokens), dtype=torch.int32) - self.segment_start_of_token

    def on(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tokens, their positions and the segments' starts, on `device`."""
        return self.tokens.to(device), self.positions.to(device), self.starts.to(device)


@dataclass(frozen=True)
class HeadLayer:
    """A linear layer of a classifier's head, or else a LayerNorm."""

    name: str  # of its module in the checkpoint
    activation: str = "Identity"  # a class of `torch.nn`
    has_bias: bool = True
    norm_eps: float | None = None  # set for a LayerNorm

    @property
    def tensor_names(self) -> list[str]:
        return [f"{self.name}.weight", f"{self.name}.bias"][: 1 + self.has_bias]


@dataclass(frozen=True)
class ClassifierSpec:
    """A classifier's head, before its weights are read. The last layer gives the logits."""

    layers: tuple[HeadLayer, ...]
    pooling: str = "cls"  # a token classifier has no use for it


class Encoder(ABC):
    """A transformer that turns segments into hidden states.

    It runs one batch at a time, of at most `capacity_tokens` tokens.
    """

    # Whether a classifier with one label is a cross-encoder, which can score a pair of texts.
    classifies_pairs: ClassVar[bool] = True
    progress_at = 0.0  # When the latest layer began. It tells a long pass from a stalled one.

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, capacity_tokens: int) -> None: ...

    @classmethod
    @abstractmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        """Refuse, from the config alone, any variant that this class would compute wrongly."""

    @classmethod
    @abstractmethod
    def check_tensor_names(cls, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint that lacks a tensor, or has one in a layer that is never read."""

    @classmethod
    @abstractmethod
    def classifier(cls, checkpoint: Checkpoint, per_token: bool) -> ClassifierSpec:
        """Describe the head of the family's sequence classifier, or of its token classifier."""

    @classmethod
    def may_generate(cls, checkpoint: Checkpoint) -> bool:
        """Return whether the checkpoint's config is also that of a generating language model."""
        return False

    @classmethod
    @abstractmethod
    def max_positions(cls, checkpoint: Checkpoint) -> int:
        """Return the length of the longest segment that the model has positions for."""

    @abstractmethod
    def forward(self, segments: Segments, first_only: bool = False) -> Tensor:
        """Return the last hidden states, `[tokens, hidden size]`, valid until the next call.

        With `first_only`, there is only a row for the first token of each segment.
        """


def require(checkpoint: Checkpoint, key: str, default: object, supported: Sequence) -> None:
    """Raise `ModelError` unless the config's `key`, or else `default`, is supported."""
    if (value := checkpoint.raw_config.get(key, default)) not in supported:
        raise ModelError(
            f"encoder {checkpoint.name!r} has {key} {value!r}; supported: "
            + ", ".join(map(str, supported))
        )
