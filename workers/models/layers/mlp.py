"""The dense feed-forward sublayers."""

from dataclasses import dataclass

from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.linear import Activation
from ..loading.source import WeightSource
from .base import Forward, Sublayer, Workspace
from .linear import Linear


@dataclass
class GatedMlp(Sublayer):
    """Computes `down(activation(gate(x)) * up(x))`."""

    gate_up: Linear
    activation: Activation
    down: Linear

    def can_split(self, rank: Rank) -> bool:
        return self.down.inputs >= rank.size

    def split(self, rank: Rank) -> None:
        self.gate_up.keep_heads(rank, (self.down.inputs, 1), (self.down.inputs, 1))
        self.down.split(rank, gathers_inputs=True)

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._gate_up = workspace.scratch("gate_up", self.gate_up.width)

    def run(self, x: Tensor, forward: Forward) -> None:
        gate_up = self._gate_up[: x.shape[0]]  # [tokens, 2 * intermediate size]
        if self.gate_up.only_multiplies(forward) and self.down.only_multiplies(forward):
            first, second = self.gate_up.matrix, self.down.matrix
            forward.kernels.gated_mlp(x, first, self.activation, second, gate_up, x)
            return
        gate, up = gate_up.chunk(2, 1)
        self.gate_up.run(x, gate_up, forward)
        forward.kernels.activate(gate, self.activation, gate, up)
        self.down.run(gate, x, forward)


@dataclass
class Mlp(Sublayer):
    """Computes `down(activation(up(x)))`."""

    up: Linear
    activation: Activation
    down: Linear

    def can_split(self, rank: Rank) -> bool:
        return self.down.inputs >= rank.size

    def split(self, rank: Rank) -> None:
        self.up.keep_heads(rank, (self.down.inputs, 1))
        self.down.split(rank, gathers_inputs=True)

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._up = workspace.scratch("up", self.up.width)

    def run(self, x: Tensor, forward: Forward) -> None:
        up = self._up[: x.shape[0]]  # [tokens, intermediate size]
        self.up.run(x, up, forward)
        forward.kernels.activate(up, self.activation, up)
        self.down.run(up, x, forward)
