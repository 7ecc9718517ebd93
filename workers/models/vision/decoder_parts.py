"""The changes that images make to a decoder. None of them changes a bit of a text's result."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....kernels.interface import Rotation
from ..layers.base import Forward, Workspace
from ..layers.layer import Layer
from ..layers.mixers.attention import Attention
from ..layers.rotary import Rotary
from ..loading.source import WeightSource
from ..spec import ImageUse, ModelSpec


@dataclass(frozen=True)
class MultiAxisRotary(Rotary):
    """M-RoPE, in which each pair of an image token turns by its time, its row or its column.

    The table has a spare row for each token of a step, after the context's rows. The runner
    gathers an image token's cosines and sines into one, and gives that row as the token's position.
    The kernels therefore need no case for it.
    """

    def rotation(self, workspace: Workspace) -> Rotation:
        def table() -> Tensor:
            spare_rows = torch.zeros(workspace.step_tokens, 2 * len(self.frequencies))
            return torch.cat([self.table(workspace.context_tokens), spare_rows])

        return Rotation(workspace.shared(self, table), self.neighbours)


class DeepstackLayer(Layer):
    """A layer that adds `features` to its output. They are zero except in an image's rows."""

    def __init__(self, layer: Layer, index: int, hidden_size: int) -> None:
        super().__init__(*layer.branches)
        self._index = index
        self._hidden_size = hidden_size

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self.features = workspace.scratch(f"deepstack{self._index}", self._hidden_size)

    def run(self, forward: Forward) -> None:
        super().run(forward)
        residual = forward.residual
        forward.kernels.add_scaled(self.features[: len(residual)], 1, residual, residual)


def with_image_use(model: ModelSpec, use: ImageUse) -> ModelSpec:
    """Return the decoder with the rotary embedding and the layers that its images need."""
    layers = list(map(deepcopy, model.layers))
    if use.rotary_axes:
        for attention in _attentions(layers):
            rotary = attention.rotary
            assert rotary and len(rotary.frequencies) == len(use.rotary_axes)
            attention.rotary = MultiAxisRotary(rotary.frequencies, rotary.amplitude)
    for index in range(use.deepstack_layers):
        layers[index] = DeepstackLayer(layers[index], index, model.hidden_size)
    return replace(model, layers=tuple(layers), image_use=use)


def rotary_pairs(model: ModelSpec) -> int:
    """Return how many pairs of a head's dimensions rotate."""
    rotary = _attentions(model.layers)[0].rotary
    return len(rotary.frequencies) if rotary else 0


def multi_axis_tables(layers: Sequence[Layer]) -> list[Tensor]:
    """Return the distinct M-RoPE tables of these loaded layers."""
    tables = {
        attention.rotary: attention._rotation.table
        for attention in _attentions(layers)
        if isinstance(attention.rotary, MultiAxisRotary)
    }
    return [table for table in tables.values() if table is not None]


def _attentions(layers: Sequence[Layer]) -> list[Attention]:
    return [each for layer in layers for each in layer.modules() if isinstance(each, Attention)]
