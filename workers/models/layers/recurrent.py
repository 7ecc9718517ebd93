"""Mixers whose state does not grow with the sequence: the gated delta net and Mamba2."""

from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.recurrent import Coefficients, Recurrence, RecurrentInputs
from ..loading.source import WeightSource
from .base import Forward, Shapes, Sublayer, Workspace
from .linear import Linear, Section, rank_rows
from .norm import RmsNorm


class Recurrent(Sublayer):
    """The module `at`, with its tensors under the names that both kinds share."""

    def __init__(
        self, layer: int, at: str, shape: Recurrence, project: Linear, norm: RmsNorm
    ) -> None:
        self.layer = layer
        self.at = at
        self.shape = shape
        self.project = project
        self.norm = norm
        self.output = Linear(at, shape.heads * shape.value_size, out_proj=project.inputs)
        self._gate_first = shape.rule == "mamba2"
        self._normed = self.output.inputs // shape.groups if self._gate_first else shape.value_size
        self._norm_spans_ranks = False
        self._own_channels: Tensor | slice = slice(None)
        self._own_heads: Tensor | slice = slice(None)
        self._own_values: Tensor | slice = slice(None)
        self._small: Shapes = {
            "conv1d.weight": (shape.channels, 1, shape.taps),
            "dt_bias": (shape.heads,),
            "A_log": (shape.heads,),
        }

    @property
    def recurrence(self) -> Recurrence | None:
        return self.shape

    def weight_shapes(self) -> Shapes:
        small = {f"{self.at}.{name}": size for name, size in self._small.items()}
        return super().weight_shapes() | small

    def can_split(self, rank: Rank) -> bool:
        return rank.can_share(self.shape.heads, self.shape.groups)

    def split(self, rank: Rank) -> None:
        shape = self.shape
        self._norm_spans_ranks = self._gate_first and shape.groups < rank.size
        self.project.keep_heads(rank, *self._sections)
        self.output.split(rank, gathers_inputs=not self._norm_spans_ranks)
        self._own_channels = rank_rows(rank, *self._channels)
        self._own_heads = rank_rows(rank, (shape.heads, 1))
        if not self._norm_spans_ranks:
            self._own_values = rank_rows(rank, self._values)
        groups = len(rank.share(shape.groups))
        heads = len(rank.share(shape.heads))
        self.shape = replace(shape, groups=groups, heads=heads)

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        small = {
            name: source.vector(f"{self.at}.{name}", *size) for name, size in self._small.items()
        }
        small["rates"] = -small["A_log"].exp()  # whole, since torch rounds a tensor's tail its way
        small = {
            name: values[self._own_channels if name.startswith("conv") else self._own_heads]
            for name, values in small.items()
        }
        filters = small["conv1d.weight"][:, 0].T.contiguous()
        bias = small.get("conv1d.bias", torch.zeros_like(filters[0]))
        by_head = small["dt_bias"], small["rates"], small.get("D")
        self.coefficients = Coefficients(filters, bias, *by_head)
        norm_weight = self.norm.weight.repeat(self.output.inputs // self.norm.size)
        self._norm_weight = norm_weight[self._own_values]
        self._projected = workspace.scratch("projected", self.project.width)
        self._mixed = workspace.scratch("mixed", self.shape.heads * self.shape.value_size)
        if self._norm_spans_ranks:
            self._all_heads = workspace.scratch("mixed_and_gates", 2 * self.output.inputs)
        size = workspace.step_tokens, self.shape.prepared_values
        self._prepared = workspace.shared(("prepared", size), lambda: torch.zeros(size))

    def run(self, x: Tensor, forward: Forward) -> None:
        kernels = forward.kernels
        shape = self.shape
        tokens = x.shape[0]
        projected = self._projected[:tokens]
        mixed = self._mixed[:tokens]
        signals, gates = self._unpack(projected)
        memory, recurrent_metadata = forward.state(self.layer)
        self.project.run(x, projected, forward)
        kernels.recur(
            signals,
            shape,
            self.coefficients,
            memory,
            recurrent_metadata,
            self._prepared[:tokens],
            mixed,
        )
        if self._norm_spans_ranks:
            mixed, gates = map(forward.gather, (mixed, gates), self._all_heads[:tokens].chunk(2, 1))
        weight = self._norm_weight
        eps = self.norm.eps
        kernels.gated_norm(mixed, gates, weight, self._normed, eps, self._gate_first)
        self.output.run(mixed, x, forward)

    @property
    def _values(self) -> Section:
        return self.shape.heads, self.shape.value_size

    @property
    def _channels(self) -> list[Section]:
        keys = self.shape.groups, self.shape.key_size
        return [self._values, keys, keys] if self._gate_first else [keys, keys, self._values]

    @property
    @abstractmethod
    def _sections(self) -> list[Section]:
        """Of the outputs of `project`."""

    @abstractmethod
    def _unpack(self, projected: Tensor) -> tuple[RecurrentInputs, Tensor]:
        """What the recurrence reads, and the norm's gates."""


class DeltaNet(Recurrent):
    def __init__(self, layer: int, at: str, shape: Recurrence, width: int, eps: float) -> None:
        project = Linear(
            at,
            width,
            in_proj_qkv=shape.channels,
            in_proj_z=shape.heads * shape.value_size,
            in_proj_b=shape.heads,
            in_proj_a=shape.heads,
        )
        super().__init__(layer, at, shape, project, RmsNorm(f"{at}.norm", shape.value_size, eps))

    @property
    def _sections(self) -> list[Section]:
        return [*self._channels, self._values, (self.shape.heads, 1), (self.shape.heads, 1)]

    def _unpack(self, projected: Tensor) -> tuple[RecurrentInputs, Tensor]:
        heads = self.shape.heads
        edges = self.shape.channels, -2 * heads, -heads
        channels, gates, strengths, steps = projected.tensor_split(edges, 1)
        return RecurrentInputs(channels, steps, strengths), gates


class Mamba2(Recurrent):
    def __init__(
        self, layer: int, at: str, shape: Recurrence, width: int, eps: float, filter_bias: bool
    ) -> None:
        inner = shape.heads * shape.value_size
        project = Linear(at, width, in_proj=inner + shape.channels + shape.heads)
        super().__init__(layer, at, shape, project, RmsNorm(f"{at}.norm", inner, eps))
        self._small["D"] = (shape.heads,)
        if filter_bias:
            self._small["conv1d.bias"] = (shape.channels,)

    @property
    def _sections(self) -> list[Section]:
        return [self._values, *self._channels, (self.shape.heads, 1)]

    def _unpack(self, projected: Tensor) -> tuple[RecurrentInputs, Tensor]:
        edges = -self.shape.channels - self.shape.heads, -self.shape.heads
        gates, channels, steps = projected.tensor_split(edges, 1)
        return RecurrentInputs(channels, steps, None), gates
