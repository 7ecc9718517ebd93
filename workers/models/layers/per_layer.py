"""Gemma 4's layers, which scale the residual and may each take a per-layer embedding."""

from dataclasses import dataclass

from torch import Tensor

from ....kernels.linear import Activation
from ..loading.source import WeightSource
from .base import Forward, Module, Shapes, Workspace
from .embeddings import VocabularyShard
from .layer import Branch, Layer
from .linear import Linear, rank_rows
from .norm import RmsNorm
from .vector import Vector

# The scratch buffer that PerLayerInputs fills and every PerLayerGate reads.
_BUFFER = "per_layer_inputs"


@dataclass
class PerLayerInputs(Module):
    """Computes the per-layer embeddings of all layers, as `[tokens, layers * size]`.

    They are the rows of a second embedding table, mixed with a projection of the main embeddings.
    """

    table: str  # the second embedding table's name in the checkpoint
    projection: str  # the projection's name in the checkpoint
    norm: RmsNorm  # applied to each layer's part of the projection
    vocabulary: int
    hidden_size: int
    width: int  # layers * the size of one layer's embedding

    def weight_shapes(self) -> Shapes:
        return super().weight_shapes() | {
            f"{self.table}.weight": (self.vocabulary, self.width),
            f"{self.projection}.weight": (self.width, self.hidden_size),
        }

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._shard = VocabularyShard(self.vocabulary, workspace)
        self._table = source.table(self.table, self._shard.token_ids, self.width)
        # Under tensor parallelism, each rank loads only its share of the projection's rows.
        rows = rank_rows(workspace.exchange.rank, (self.width, 1)) if workspace.exchange else None
        self._projection = source.matrix({self.projection: self.width}, self.hidden_size, rows)
        self._inputs = workspace.scratch(_BUFFER, self.width)
        self._rows = workspace.scratch("per_layer_rows", self.width)

    def run(self, forward: Forward) -> None:
        """Fill the buffer. Call this before layer 0, while the residual holds the embeddings."""
        kernels = forward.kernels
        tokens = forward.batch.tokens
        inputs = self._inputs[: len(tokens)]
        rows = self._rows[: len(tokens)]
        shard = forward.rank_columns(inputs) if forward.exchange else inputs
        kernels.linear(forward.residual, self._projection, shard)
        if forward.exchange:
            forward.gather(shard, inputs)
        # The next four calls compute, with `size` as the size of one layer's embedding:
        # inputs = (norm(inputs / sqrt(hidden_size)) + table[tokens] * sqrt(size)) / sqrt(2).
        kernels.add_scaled(inputs, self.hidden_size**-0.5, inputs)
        self.norm.run(inputs.view(-1, self.norm.size), forward)
        self._shard.look_up(tokens, self._table, self.norm.size**0.5, rows)
        kernels.add_scaled(inputs, 0.5**0.5, inputs, rows, 0.5**0.5)


@dataclass
class PerLayerGate(Module):
    """Adds `norm(output(activation(gate(residual)) * this layer's embedding))` to the residual."""

    layer: int
    layers: int
    gate: Linear
    activation: Activation
    output: Linear
    norm: RmsNorm

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._all_inputs = workspace.scratch(_BUFFER, self.layers * self.output.inputs)
        self._input = self._all_inputs.chunk(self.layers, 1)[self.layer]
        self._gate = workspace.scratch("per_layer_gate", self.output.inputs)

    def inputs_from(self, layer: int) -> Tensor:
        """Return the part of the buffer that holds the embeddings of `layer` and all later ones."""
        return self._all_inputs[:, layer * self.output.inputs :]

    def run(self, forward: Forward) -> None:
        """Add the feed-forward's output, which waits in `forward.hidden`, to the residual.

        This module's own output then takes its place there, and `ScaledLayer.run` adds that.
        """
        kernels = forward.kernels
        x = forward.hidden
        residual = forward.residual
        gate = self._gate[: len(x)]
        kernels.add_scaled(x, 1, residual, residual)  # residual += x
        self.gate.run(residual, gate, forward)
        kernels.activate(gate, self.activation, gate, self._input[: len(x)])
        self.output.run(gate, x, forward)
        self.norm.run(x, forward)


class ScaledLayer(Layer):
    """A layer that ends by multiplying the whole residual by a learned scalar.

    In a model with per-layer embeddings, every layer has a `gate`, and only layer 0 has `inputs`.
    """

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

    @property
    def leaves_residual_pending(self) -> bool:
        return False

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
        # residual = scale * hidden + scale * residual, which also adds the pending output.
        forward.kernels.add_scaled(forward.hidden, scale, residual, residual, scale)
        forward.residual_pending = False
