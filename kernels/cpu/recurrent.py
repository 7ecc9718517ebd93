"""Recurrent layers on the CPU."""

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
    _launch: Callable[..., None]

    def allocate_states(self, rows: int, layers: int, values: int) -> Tensor:
        return Arena().zeros((rows, layers, values), torch.float32)

    def recur(
        self,
        signals: RecurrentInputs,
        shape: Recurrence,
        weights: Coefficients,
        memory: RecurrentState,
        recurrent_metadata: RecurrentMetadata,
        prepared: Tensor,
        out: Tensor,
    ) -> None:
        shared = (
            *(shape.rule == "delta", shape.groups, shape.heads, shape.key_size, shape.value_size),
            *(shape.taps, shape.channels, *shape.offsets, shape.prepared_values),
            *(*rows(memory.slots), *rows(memory.log), *rows(prepared)),
            *map(ints, vars(recurrent_metadata).values()),
            len(recurrent_metadata.sources),
        )
        inputs = (*rows(signals.channels), *rows(signals.steps), *rows(signals.strengths))
        filters = (*rows(weights.filters), weights.filter_bias)
        self._launch("convolve", *shared, *inputs, *filters, weights.step_bias, weights.rates)
        self._launch("scan", *shared, weights.skips, LENGTH_EPS, *rows(out))

    def gated_norm(
        self, x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, gate_first: bool
    ) -> None:
        options = (size, weight, float(eps), gate_first)
        self._launch("gated_norm", *rows(x), *rows(gates), *x.shape, *options)
