"""The operands of a recurrent layer, and the seeded ones on which the tuner tries its scans."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...recurrent import (
    Coefficients,
    Recurrence,
    RecurrentInputs,
    RecurrentMetadata,
    RecurrentState,
)

_EARLIER_TOKENS = 16


@dataclass(frozen=True)
class Problem:
    """The arguments of `Kernels.recur`, in its order."""

    inputs: RecurrentInputs
    shape: Recurrence
    weights: Coefficients
    state: RecurrentState
    metadata: RecurrentMetadata
    prepared: Tensor
    out: Tensor

    @classmethod
    def seeded(
        cls, shape: Recurrence, tokens: int, dtype: torch.dtype, device: torch.device
    ) -> "Problem":
        """Return one new sequence, whose tokens are the same bfloat16 values in any `dtype`."""
        generator = torch.Generator().manual_seed(0)
        ints = partial(torch.tensor, dtype=torch.int32, device=device)

        def normal(*size: int) -> Tensor:
            return torch.randn(size, generator=generator).to(device)

        sections = [shape.channels, shape.heads, shape.heads]
        projected = normal(tokens, sum(sections)).bfloat16().to(dtype)
        channels, steps, strengths = projected.split(sections, 1)
        weights = Coefficients(
            filters=normal(shape.taps, shape.channels) / shape.taps**0.5,
            filter_bias=normal(shape.channels),
            step_bias=normal(shape.heads),
            rates=-(normal(shape.heads) - 3).exp(),  # slow enough to reach across chunks
            skips=normal(shape.heads) if shape.rule == "mamba2" else None,
        )
        metadata = RecurrentMetadata(
            starts=ints([0, tokens]),
            sources=ints([-1]),
            saves=ints([-1] * (tokens - 1) + [0]),
            logs=ints([-1] * tokens),
            replay_starts=ints([0, 0]),
            replays=ints([0]),
        )
        width = shape.heads * shape.value_size or shape.channels
        return cls(
            RecurrentInputs(channels, steps, strengths if shape.rule == "delta" else None),
            shape,
            weights,
            RecurrentState(normal(1, shape.state_values), normal(1, shape.log_values)),
            metadata,
            torch.empty(tokens, shape.prepared_values, device=device),
            torch.empty(tokens, width, dtype=dtype, device=device),
        )

    @classmethod
    def continued(
        cls, shape: Recurrence, tokens: int, dtype: torch.dtype, device: torch.device
    ) -> tuple["Problem", "Problem"]:
        """Return a short problem, and one of `tokens` that starts from its state and saves none."""
        earlier = cls.seeded(shape, _EARLIER_TOKENS, dtype, device)
        later = cls.seeded(shape, tokens, dtype, device)
        later.metadata.sources.fill_(0)
        later.metadata.saves.fill_(-1)
        return earlier, replace(later, state=earlier.state)

    @property
    def longest(self) -> int:
        """The most tokens that a sequence can have, unless other sequences are padding."""
        return len(self.out) - len(self.metadata.sources) + 1
