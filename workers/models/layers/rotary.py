"""Rotary position embeddings. Layers with equal rotary embeddings share one table."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ....kernels.interface import Rotation
from .base import Workspace


@dataclass(frozen=True)
class Rotary:
    """A rotary embedding: the angle by which each pair of a head's dimensions turns."""

    frequencies: tuple[float, ...]  # one for each pair; any further dimensions do not rotate
    amplitude: float = 1.0  # multiplies the cosines and sines, as in YaRN
    neighbours: bool = False  # whether a pair is dimensions 2i and 2i + 1, not i and i + pairs

    def rotation(self, workspace: Workspace) -> Rotation:
        """Return the table for the whole context, in the form that the kernels take."""
        table = workspace.shared(self, partial(self.table, workspace.context_tokens))
        return Rotation(table, self.neighbours)

    def table(self, positions: int) -> Tensor:
        """Return `[positions, 2 * pairs]`: each position's cosines, and then its sines."""
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32)
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) * self.amplitude


@dataclass(frozen=True, kw_only=True)
class LongRotary(Rotary):
    """LongRoPE, which has one set of frequencies for short contexts and one for long ones.

    The choice depends on the server's `max_context_tokens`, not on a request's length. It is made
    once, since keys in the cache cannot be rotated again.
    """

    short_context: int  # `frequencies` serves a context of up to this many tokens
    long_frequencies: tuple[float, ...]

    def table(self, positions: int) -> Tensor:
        chosen = self.long_frequencies if positions > self.short_context else self.frequencies
        return Rotary(chosen, self.amplitude).table(positions)


@dataclass(frozen=True, kw_only=True)
class QueryScalingRotary(Rotary):
    """A rotary embedding that also scales queries by `1 + beta * ln(1 + position // period)`.

    Ministral 3 uses it, and its config calls `beta` `llama_4_scaling_beta`.
    """

    beta: float
    period: int

    def rotation(self, workspace: Workspace) -> Rotation:
        def scales() -> Tensor:
            periods = torch.arange(workspace.context_tokens) // self.period
            return 1 + self.beta * periods.float().log1p()

        shared = workspace.shared((self, "query scales"), scales)
        return replace(super().rotation(workspace), query_scales=shared)
