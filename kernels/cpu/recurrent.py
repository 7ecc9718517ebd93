"""Launches the recurrent layers' kernels in `csrc/recurrent/`."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..recurrent import (
    LENGTH_EPS,
    Coefficients,
    Recurrence,
    RecurrentInputs,
    RecurrentKernels,
    RecurrentMetadata,
    RecurrentState,
)
from .arguments import ints, rows
from .memory import Arena


class CpuRecurrent(RecurrentKernels):
    """The recurrent operations of `CpuKernels`."""

    _launch: Callable[..., None]

    def allocate_states(self, rows: int, layers: int, values: int) -> Tensor:
        return Arena().zeros((rows, layers, values), torch.float32)

    def recur(
        self,
        inputs: RecurrentInputs,
        shape: Recurrence,
        weights: Coefficients,
        state: RecurrentState,
        metadata: RecurrentMetadata,
        prepared: Tensor,
        out: Tensor,
    ) -> None:
        sizes = (shape.groups, shape.heads, shape.key_size, shape.value_size, shape.taps)
        layout = (shape.channels, *shape.offsets, shape.prepared_values)
        buffers = (*rows(state.slots), *rows(state.log), *rows(prepared if shape.heads else out))
        indices = [ints(values) for name, values in vars(metadata).items() if name != "host"]
        # Both kernels start with the structs `Recurrence` and `RecurrentMetadata`.
        shared = (shape.rule == "delta", *sizes, *layout, *buffers, *indices, len(metadata.sources))
        tokens = (*rows(inputs.channels), *rows(inputs.steps), *rows(inputs.strengths))
        filters = (*rows(weights.filters), weights.filter_bias)
        self._launch("convolve", *shared, *tokens, *filters, weights.step_bias, weights.rates)
        if shape.heads:
            self._launch("scan", *shared, weights.skips, LENGTH_EPS, *rows(out))

    def gated_norm(
        self, x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, gate_first: bool
    ) -> None:
        options = (size, weight, float(eps), gate_first)
        self._launch("gated_norm", *rows(x), *rows(gates), *x.shape, *options)
