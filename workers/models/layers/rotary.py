"""Rotary position embeddings. Layers with equal rotaries share one table."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ....kernels.interface import Rotation
from .base import Workspace


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # one for each pair; the dimensions after them do not turn
    amplitude: float = 1.0
    neighbours: bool = False  # a pair is dimensions 2i and 2i + 1

    def rotation(self, workspace: Workspace) -> Rotation:
        table = workspace.shared(self, partial(self.table, workspace.context_tokens))
        return Rotation(table, self.neighbours)

    def table(self, positions: int) -> Tensor:
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32)
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * self.amplitude


@dataclass(frozen=True, kw_only=True)
class LongRotary(Rotary):
    """LongRoPE. The served context chooses the frequencies, since cached keys cannot change."""

    short_context: int
    long_frequencies: tuple[float, ...]

    def table(self, positions: int) -> Tensor:
        chosen = self.long_frequencies if positions > self.short_context else self.frequencies
        return Rotary(chosen, self.amplitude).table(positions)


@dataclass(frozen=True, kw_only=True)
class SharpeningRotary(Rotary):
    """Also multiplies queries by 1 + beta ln(1 + position // period)."""

    beta: float
    period: int

    def rotation(self, workspace: Workspace) -> Rotation:
        def scales() -> Tensor:
            periods = torch.arange(workspace.context_tokens) // self.period
            return 1 + self.beta * periods.float().log1p()

        shared = workspace.shared((self, "query scales"), scales)
        return replace(super().rotation(workspace), query_scales=shared)
