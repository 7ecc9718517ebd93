"""Rotary position embeddings."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotary:
    """Layers with equal rotaries share one table."""

    frequencies: tuple[float, ...]  # one for each pair of a head's dimensions
    amplitude: float = 1.0

    def table(self, positions: int) -> Tensor:
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32)
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * self.amplitude
