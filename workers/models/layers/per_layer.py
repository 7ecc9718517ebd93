"""Gemma 4's layers, which scale the residual and may each take an embedding of their own."""

from dataclasses import dataclass

from ....kernels.linear import Activation
from ..loading.source import WeightSource
from .base import Forward, Module, Shapes, Workspace
from .layer import Branch, Layer
from .linear import Linear, rank_rows
from .norm import RmsNorm
from .table import VocabularyShard
from .vector import Vector

_BUFFER = "per_layer_inputs"


@dataclass
class PerLayerInputs(Module):
    """All layers' inputs: a second table's rows, mixed with a projection of the first one's."""

    table: str
    projection: str
    norm: RmsNorm  # of one layer's part of the projection
    vocabulary: int
    hidden_size: int
    width: int  # of all the layers' inputs

    def weight_shapes(self) -> Shapes:
        return super().weight_shapes() | {
            f"{self.table}.weight": (self.vocabulary, self.width),
            f"{self.projection}.weight": (self.width, self.hidden_size),
        }

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._tokens = VocabularyShard(self.vocabulary, workspace)
        self._table = source.table(self.table, self._tokens.held, self.width)
        rows = rank_rows(workspace.exchange.rank, (self.width, 1)) if workspace.exchange else None
        self._projection = source.matrix({self.projection: self.width}, self.hidden_size, rows)
        self._inputs = workspace.scratch(_BUFFER, self.width)
        self._rows = workspace.scratch("per_layer_rows", self.width)

    def run(self, forward: Forward) -> None:
        """Before the first layer, while the residual holds the embeddings."""
        kernels = forward.kernels
        tokens = forward.batch.tokens
        inputs = self._inputs[: len(tokens)]
        rows = self._rows[: len(tokens)]
        own = forward.rank_columns(inputs) if forward.exchange else inputs
        kernels.linear(forward.residual, self._projection, own)
        if forward.exchange:
            forward.gather(own, inputs)
        kernels.add_scaled(inputs, self.hidden_size**-0.5, inputs)
        self.norm.run(inputs.view(-1, self.norm.size), forward)
        self._tokens.look_up(tokens, self._table, self.norm.size**0.5, rows)
        kernels.add_scaled(inputs, 0.5**0.5, inputs, rows, 0.5**0.5)


@dataclass
class PerLayerGate(Module):
    """residual += norm(output(activation(gate(residual)) * this layer's input))"""

    layer: int
    layers: int
    gate: Linear
    activation: Activation
    output: Linear
    norm: RmsNorm

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        inputs = workspace.scratch(_BUFFER, self.layers * self.output.inputs)
        self._input = inputs.chunk(self.layers, 1)[self.layer]
        self._gate = workspace.scratch("per_layer_gate", self.output.inputs)

    def run(self, forward: Forward) -> None:
        kernels = forward.kernels
        x = forward.hidden
        residual = forward.residual
        gate = self._gate[: len(x)]
        kernels.add_scaled(x, 1, residual, residual)
        self.gate.run(residual, gate, forward)
        kernels.activate(gate, self.activation, gate, self._input[: len(x)])
        self.output.run(gate, x, forward)
        self.norm.run(x, forward)


class ScaledLayer(Layer):
    """Ends by multiplying the whole residual by a stored number."""

    def __init__(
        self,
        *branches: Branch,
        scalar: Vector,
        inputs: PerLayerInputs | None,
        gate: PerLayerGate | None,
    ) -> None:
        super().__init__(*branches)
        self.scalar = scalar
        self.inputs = inputs
        self.gate = gate

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._scale = float(self.scalar.values)

    def run(self, forward: Forward) -> None:
        if self.inputs:
            self.inputs.run(forward)
        super().run(forward)
        if self.gate:
            self.gate.run(forward)
        residual = forward.residual
        scale = self._scale
        forward.kernels.add_scaled(forward.hidden, scale, residual, residual, scale)
        forward.pending = False
