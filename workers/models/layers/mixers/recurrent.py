"""Token mixers whose state does not grow with the sequence: the gated delta net and Mamba2."""

from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from .....kernels.exchange import Rank
from .....kernels.recurrent import Coefficients, Recurrence, RecurrentInputs
from ...loading.source import WeightSource
from ..base import Forward, Shapes, Sublayer, Workspace
from ..linear import Linear, Section, rank_rows
from ..norm import RmsNorm


class Recurrent(Sublayer):
    """The common part of both recurrent mixers, whose tensors lie under `prefix`.

    It projects the input, runs the convolution and the recurrence, applies a gated norm, and
    projects back.
    """

    def __init__(
        self, layer: int, prefix: str, shape: Recurrence, project: Linear, norm: RmsNorm
    ) -> None:
        self.layer = layer
        self.prefix = prefix
        self.shape = shape
        self.project = project
        self.norm = norm
        self.output = Linear(prefix, shape.heads * shape.value_size, out_proj=project.inputs)
        # Mamba2 gates before its norm, and norms a group of heads as one vector. The delta net
        # norms each head, and gates afterwards.
        self._is_mamba2 = shape.rule == "mamba2"
        self._norm_group_size = (
            self.output.inputs // shape.groups if self._is_mamba2 else shape.value_size
        )
        # With more ranks than groups, one norm needs the values of several ranks.
        self._norm_crosses_ranks = False
        # What this rank holds of the convolution's channels, the heads, and their values.
        self._rank_channels: Tensor | slice = slice(None)
        self._rank_heads: Tensor | slice = slice(None)
        self._rank_values: Tensor | slice = slice(None)
        self._parameter_shapes: Shapes = {
            "conv1d.weight": (shape.channels, 1, shape.taps),
            "dt_bias": (shape.heads,),
            "A_log": (shape.heads,),
        }

    @property
    def recurrence(self) -> Recurrence | None:
        return self.shape

    def weight_shapes(self) -> Shapes:
        parameters = {
            f"{self.prefix}.{name}": size for name, size in self._parameter_shapes.items()
        }
        return super().weight_shapes() | parameters

    def can_split(self, rank: Rank) -> bool:
        return rank.can_shard(self.shape.heads, self.shape.groups)

    def split(self, rank: Rank) -> None:
        shape = self.shape
        self._norm_crosses_ranks = self._is_mamba2 and shape.groups < rank.size
        self.project.keep_heads(rank, *self._sections)
        self.output.split(rank, gathers_inputs=not self._norm_crosses_ranks)
        self._rank_channels = rank_rows(rank, *self._channel_sections)
        self._rank_heads = rank_rows(rank, (shape.heads, 1))
        if not self._norm_crosses_ranks:
            self._rank_values = rank_rows(rank, self._value_section)
        groups = len(rank.shard(shape.groups))
        heads = len(rank.shard(shape.heads))
        self.shape = replace(shape, groups=groups, heads=heads)

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        parameters = {
            name: source.vector(f"{self.prefix}.{name}", *size)
            for name, size in self._parameter_shapes.items()
        }
        # Take the exponential before slicing, since torch rounds the tail of a tensor differently,
        # and all numbers of ranks must give the same bits.
        parameters["rates"] = -parameters["A_log"].exp()
        parameters = {
            name: values[self._rank_channels if name.startswith("conv") else self._rank_heads]
            for name, values in parameters.items()
        }
        filters = parameters["conv1d.weight"][:, 0].T.contiguous()  # [taps, channels]
        bias = parameters.get("conv1d.bias", torch.zeros_like(filters[0]))
        by_head = parameters["dt_bias"], parameters["rates"], parameters.get("D")
        self.coefficients = Coefficients(filters, bias, *by_head)
        norm_weight = self.norm.weight.repeat(self.output.inputs // self.norm.size)
        self._norm_weight = norm_weight[self._rank_values]
        self._projected = workspace.scratch("projected", self.project.width)
        self._recurrence_output = workspace.scratch(
            "mixed", self.shape.heads * self.shape.value_size
        )
        if self._norm_crosses_ranks:
            self._all_heads = workspace.scratch("mixed_and_gates", 2 * self.output.inputs)
        size = workspace.step_tokens, self.shape.prepared_values
        self._prepared = workspace.shared(("prepared", size), lambda: torch.zeros(size))

    def run(self, x: Tensor, forward: Forward) -> None:
        kernels = forward.kernels
        shape = self.shape
        tokens = x.shape[0]
        projected = self._projected[:tokens]
        output = self._recurrence_output[:tokens]
        inputs, gates = self._unpack(projected)
        state, recurrent_metadata = forward.state(self.layer)
        self._project(x, projected, forward)
        kernels.recur(
            inputs,
            shape,
            self.coefficients,
            state,
            recurrent_metadata,
            self._prepared[:tokens],
            output,
        )
        if self._norm_crosses_ranks:
            all_outputs, all_gates = self._all_heads[:tokens].chunk(2, 1)
            output = forward.gather(output, all_outputs)
            gates = forward.gather(gates, all_gates)
        weight = self._norm_weight
        eps = self.norm.eps
        kernels.gated_norm(output, gates, weight, self._norm_group_size, eps, self._is_mamba2)
        self.output.run(output, x, forward)

    def _project(self, x: Tensor, projected: Tensor, forward: Forward) -> None:
        """Fill `projected` in the order that `_unpack` reads."""
        self.project.run(x, projected, forward)

    @property
    def _value_section(self) -> Section:
        return self.shape.heads, self.shape.value_size

    @property
    def _channel_sections(self) -> list[Section]:
        """The sections of the convolution's channels, in the checkpoint's order."""
        keys = self.shape.groups, self.shape.key_size
        if self._is_mamba2:
            return [self._value_section, keys, keys]
        return [keys, keys, self._value_section]

    @property
    @abstractmethod
    def _sections(self) -> list[Section]:
        """The sections of the outputs of `project`, each of which is split across ranks."""

    @abstractmethod
    def _unpack(self, projected: Tensor) -> tuple[RecurrentInputs, Tensor]:
        """Split the projection into the inputs of the recurrence and the gates of the norm."""


class DeltaNet(Recurrent):
    """The gated delta net of Qwen3.5."""

    def __init__(self, layer: int, prefix: str, shape: Recurrence, width: int, eps: float) -> None:
        project = Linear(
            prefix,
            width,
            in_proj_qkv=shape.channels,
            in_proj_z=shape.heads * shape.value_size,
            in_proj_b=shape.heads,
            in_proj_a=shape.heads,
        )
        super().__init__(
            layer, prefix, shape, project, RmsNorm(f"{prefix}.norm", shape.value_size, eps)
        )

    @property
    def _sections(self) -> list[Section]:
        return [
            *self._channel_sections,
            self._value_section,
            (self.shape.heads, 1),
            (self.shape.heads, 1),
        ]

    def _unpack(self, projected: Tensor) -> tuple[RecurrentInputs, Tensor]:
        heads = self.shape.heads
        edges = self.shape.channels, -2 * heads, -heads
        channels, gates, strengths, steps = projected.tensor_split(edges, 1)
        return RecurrentInputs(channels, steps, strengths), gates


class GroupedDeltaNet(DeltaNet):
    """The gated delta net of Qwen3-Next, whose projections are laid out group by group.

    `in_proj_qkvz` has each group's query, key, values and gates together, and `in_proj_ba` its
    strengths and steps. They are copied into the order that the kernels take.
    """

    def __init__(self, layer: int, prefix: str, shape: Recurrence, width: int, eps: float) -> None:
        super().__init__(layer, prefix, shape, width, eps)
        qkvz = shape.channels + shape.heads * shape.value_size
        self.project = Linear(prefix, width, in_proj_qkvz=qkvz, in_proj_ba=2 * shape.heads)

    def can_split(self, rank: Rank) -> bool:
        return self.shape.groups % rank.size == 0

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._by_group = workspace.scratch("projected_by_group", self.project.width)

    @property
    def _group_parts(self) -> tuple[list[int], list[int]]:
        """The sizes of one group's parts in each of the two projections."""
        heads = self.shape.heads // self.shape.groups
        return [self.shape.key_size] * 2 + [heads * self.shape.value_size] * 2, [heads] * 2

    @property
    def _sections(self) -> list[Section]:
        return [(self.shape.groups, sum(sizes)) for sizes in self._group_parts]

    def _project(self, x: Tensor, projected: Tensor, forward: Forward) -> None:
        groups = self.shape.groups
        by_group = self._by_group[: len(x)]
        self.project.run(x, by_group, forward)
        projections = by_group.split([count * size for count, size in self._sections], 1)
        start = 0
        for projection, sizes in zip(projections, self._group_parts, strict=True):
            for part in projection.unflatten(1, (groups, -1)).split(sizes, 2):
                target = projected[:, start : start + groups * part.shape[2]]
                forward.kernels.copy_heads(part, target.unflatten(1, (groups, -1)))
                start += target.shape[1]


class Mamba2(Recurrent):
    """The Mamba2 mixer of Granite 4 and Nemotron-H."""

    def __init__(
        self, layer: int, prefix: str, shape: Recurrence, width: int, eps: float, filter_bias: bool
    ) -> None:
        inner = shape.heads * shape.value_size
        project = Linear(prefix, width, in_proj=inner + shape.channels + shape.heads)
        super().__init__(layer, prefix, shape, project, RmsNorm(f"{prefix}.norm", inner, eps))
        self._parameter_shapes["D"] = (shape.heads,)
        if filter_bias:
            self._parameter_shapes["conv1d.bias"] = (shape.channels,)

    @property
    def _sections(self) -> list[Section]:
        return [self._value_section, *self._channel_sections, (self.shape.heads, 1)]

    def _unpack(self, projected: Tensor) -> tuple[RecurrentInputs, Tensor]:
        edges = -self.shape.channels - self.shape.heads, -self.shape.heads
        gates, channels, steps = projected.tensor_split(edges, 1)
        return RecurrentInputs(channels, steps, None), gates
