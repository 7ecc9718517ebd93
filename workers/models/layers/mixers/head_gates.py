"""Attention whose output has one learned gate for each head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .....kernels.exchange import Rank
from ...loading.source import WeightSource
from ..base import Forward, Workspace
from ..linear import Linear
from .attention import Attention

_INPUTS_MULTIPLE = 16  # the gates are padded with zeros to a size that every matmul takes


@dataclass(kw_only=True)
class HeadGatedAttention(Attention):
    """Multiplies each head's output by the sigmoid of one output of `gate`.

    The gating kernel takes a gate for each value, so a matrix of zeros and ones repeats them.
    """

    gate: Linear

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        count = self.heads.queries
        padded = count + -count % _INPUTS_MULTIPLE
        repeating = torch.eye(count, padded).repeat_interleave(self.heads.size, 0)
        self._repeating = workspace.kernels.pack(repeating)
        self._gates = workspace.scratch("head_gates", padded)
        self._repeated = workspace.scratch("repeated_gates", self._attended_width)

    def _split_projection(self, rank: Rank) -> None:
        super()._split_projection(rank)
        self.gate.keep_heads(rank, (self.heads.queries, 1))

    def _project(self, x: Tensor, projected: Tensor, forward: Forward) -> None:
        super()._project(x, projected, forward)
        gates = self._gates[: len(x)]
        self.gate.run(x, gates[:, : self.heads.queries], forward)
        forward.kernels.linear(gates, self._repeating, self._repeated[: len(x)])

    def _attend(self, projected: Tensor, attended: Tensor, forward: Forward) -> None:
        super()._attend(projected, attended, forward)
        gates = self._repeated[: len(attended)]
        forward.kernels.gate_heads(self._by_head(gates), self._by_head(attended))
