"""LFM2's token mixer: a short causal convolution between two gates."""

import torch
from torch import Tensor

from .....kernels.exchange import Rank
from .....kernels.recurrent import Coefficients, Recurrence, RecurrentInputs
from ...loading.source import WeightSource
from ..base import Forward, Shapes, Sublayer, Workspace
from ..linear import Linear, rank_rows


class ShortConvolution(Sublayer):
    """Computes `out_proj(c * conv(b * x))`, where `in_proj` gives b, c and x.

    Its recurrent state is the last few tokens' `b * x`.
    """

    def __init__(self, layer: int, prefix: str, width: int, taps: int, has_bias: bool) -> None:
        self.layer = layer
        self.shape = Recurrence.convolution(width, taps)
        self.project = Linear(prefix, width, in_proj=3 * width)
        self.output = Linear(prefix, width, out_proj=width)
        self._rank_channels: Tensor | slice = slice(None)
        self._filter_shapes: Shapes = {f"{prefix}.conv.weight": (width, 1, taps)}
        if has_bias:
            self._filter_shapes[f"{prefix}.conv.bias"] = (width,)

    @property
    def recurrence(self) -> Recurrence | None:
        return self.shape

    def weight_shapes(self) -> Shapes:
        return super().weight_shapes() | self._filter_shapes

    def can_split(self, rank: Rank) -> bool:
        return self.shape.channels % rank.size == 0

    def split(self, rank: Rank) -> None:
        section = self.shape.channels, 1
        self.project.keep_heads(rank, section, section, section)
        self.output.split(rank, gathers_inputs=True)
        self._rank_channels = rank_rows(rank, section)
        self.shape = Recurrence.convolution(len(self._rank_channels), self.shape.taps)

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        weight, *biases = (
            source.vector(name, *size)[self._rank_channels]
            for name, size in self._filter_shapes.items()
        )
        filters = weight[:, 0].T.contiguous()  # [taps, channels]
        bias = biases[0] if biases else torch.zeros_like(filters[0])
        self.coefficients = Coefficients(filters, bias, bias[:0], bias[:0], None)  # it has no heads
        self._projected = workspace.scratch("projected", self.project.width)
        self._convolved = workspace.scratch("mixed", self.shape.channels)

    def run(self, x: Tensor, forward: Forward) -> None:
        kernels = forward.kernels
        projected = self._projected[: len(x)]
        convolved = self._convolved[: len(x)]
        input_gates, output_gates, channels = projected.chunk(3, 1)
        state, metadata = forward.state(self.layer)
        self.project.run(x, projected, forward)
        kernels.activate(channels, "identity", channels, input_gates)
        inputs = RecurrentInputs(channels, channels[:, :0], None)
        kernels.recur(inputs, self.shape, self.coefficients, state, metadata, convolved, convolved)
        kernels.activate(convolved, "identity", convolved, output_gates)
        self.output.run(convolved, x, forward)
