"""Mixers whose state does not grow with the sequence: the gated delta net and Mamba2."""

from abc import abstractmethod

import torch
from torch import Tensor

from ....kernels.recurrent import Coefficients, Recurrence, Signals
from ..loading.source import WeightSource
from .base import Forward, Shapes, Sublayer, Workspace
from .linear import Linear
from .norm import RmsNorm


class Recurrent(Sublayer):
    """The module `at`, with its tensors under the names that both kinds share."""

    def __init__(
        self, layer: int, at: str, shape: Recurrence, project: Linear, norm: RmsNorm
    ) -> None:
        self.layer, self.at, self.shape = layer, at, shape
        self.project, self.norm = project, norm
        self.output = Linear(at, shape.heads * shape.value_size, out_proj=project.inputs)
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

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        small = {
            name: source.vector(f"{self.at}.{name}", *size) for name, size in self._small.items()
        }
        filters = small["conv1d.weight"][:, 0].T.contiguous()
        bias = small.get("conv1d.bias", torch.zeros_like(filters[0]))
        rates = -small["A_log"].exp()
        self.coefficients = Coefficients(filters, bias, small["dt_bias"], rates, small.get("D"))
        self._norm_weight = self.norm.weight.repeat(self.output.inputs // self.norm.size)
        self._projected = workspace.scratch("projected", self.project.matrix.outputs)
        self._mixed = workspace.scratch("mixed", self.output.inputs)
        size = workspace.step_tokens, self.shape.prepared_values
        self._prepared = workspace.shared(("prepared", size), lambda: torch.zeros(size))

    def run(self, x: Tensor, forward: Forward) -> None:
        kernels, shape, tokens = forward.kernels, self.shape, x.shape[0]
        projected, mixed = self._projected[:tokens], self._mixed[:tokens]
        signals, gates = self._split(projected)
        memory, walk = forward.state(self.layer)
        gate_first = shape.rule == "mamba2"
        normed = mixed.shape[1] // shape.groups if gate_first else shape.value_size
        self.project.run(x, projected, forward)
        kernels.recur(
            signals, shape, self.coefficients, memory, walk, self._prepared[:tokens], mixed
        )
        kernels.gated_norm(mixed, gates, self._norm_weight, normed, self.norm.eps, gate_first)
        self.output.run(mixed, x, forward)

    @abstractmethod
    def _split(self, projected: Tensor) -> tuple[Signals, Tensor]:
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

    def _split(self, projected: Tensor) -> tuple[Signals, Tensor]:
        channels, gates, strengths, steps = projected.split([*self.project.outputs.values()], 1)
        return Signals(channels, steps, strengths), gates


class Mamba2(Recurrent):
    def __init__(
        self, layer: int, at: str, shape: Recurrence, width: int, eps: float, filter_bias: bool
    ) -> None:
        inner = shape.heads * shape.value_size
        self._widths = [inner, shape.channels, shape.heads]
        project = Linear(at, width, in_proj=sum(self._widths))
        super().__init__(layer, at, shape, project, RmsNorm(f"{at}.norm", inner, eps))
        self._small["D"] = (shape.heads,)
        if filter_bias:
            self._small["conv1d.bias"] = (shape.channels,)

    def _split(self, projected: Tensor) -> tuple[Signals, Tensor]:
        gates, channels, steps = projected.split(self._widths, 1)
        return Signals(channels, steps, None), gates
