"""What a family of encoders provides. Its segments lie end to end, with no padding."""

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
    """A batch, as int32 tensors on the host."""

    tokens: Tensor
    starts: Tensor  # [segments + 1]
    type_starts: Tensor  # [segments] the offset from which a segment's tokens have type 1

    @property
    def firsts(self) -> Tensor:
        """For each token, the first row of its segment."""
        return self.starts[:-1].repeat_interleave(self.starts.diff())

    @property
    def positions(self) -> Tensor:
        return torch.arange(len(self.tokens), dtype=torch.int32) - self.firsts


class Encoder(ABC):
    """Runs one batch at a time, of at most `capacity_tokens`."""

    classifier: ClassVar[tuple[str, ...]] = ()  # the names of a cross-encoder's two dense layers
    progress_at = 0.0  # when a layer last began: a long pass is not a stalled one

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
    def may_generate(cls, checkpoint: Checkpoint) -> bool:
        """Whether its config is also that of a language model."""
        return False

    @classmethod
    @abstractmethod
    def most_tokens(cls, checkpoint: Checkpoint) -> int:
        """How long a segment the model has positions for."""

    @abstractmethod
    def forward(self, segments: Segments, first_only: bool = False) -> Tensor:
        """The last hidden states, valid until the next call: of every token, or each first one."""


def require(checkpoint: Checkpoint, key: str, default: object, supported: Sequence) -> None:
    if (value := checkpoint.raw_config.get(key, default)) not in supported:
        raise ModelError(
            f"encoder {checkpoint.name!r} has {key} {value!r}; supported: "
            + ", ".join(map(str, supported))
        )
