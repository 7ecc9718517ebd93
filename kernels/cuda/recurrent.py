"""Launches the recurrent layers' CUDA kernels, which are compiled for each shape of layer."""

from collections.abc import Callable
from functools import cache, cached_property

import torch
from torch import Tensor

from ..recurrent import (
    Coefficients,
    Recurrence,
    RecurrentInputs,
    RecurrentKernels,
    RecurrentMetadata,
    RecurrentState,
)
from .gpu import Gpu
from .programs import gated_norm_program, recurrent_program, recurrent_teams
from .raw import RawKernel, load_program

_WARP = 32
_THREADS = 128
_NORM_THREADS = 1024


class CudaRecurrent(RecurrentKernels):
    """The recurrent operations of `CudaKernels`."""

    gpu: Gpu
    dtype: torch.dtype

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
        kernels = self._recurrent(shape)
        num_seqs = len(metadata.sources)
        stores = (state.slots, state.log, metadata)
        kernels["convolve"](
            (-(-(shape.channels + 2 * shape.heads) // _THREADS), num_seqs),
            _THREADS,
            *(inputs.channels, inputs.steps, inputs.strengths),
            *(weights.filters, weights.filter_bias, weights.step_bias, weights.rates),
            *stores,
            *((prepared, None) if shape.heads else (None, out)),
        )
        if not shape.heads:
            return
        team, teams = recurrent_teams(shape)
        blocks = shape.heads * -(-shape.value_size // teams)
        kernels["scan"]((blocks, num_seqs), team * teams, prepared, weights.skips, *stores, out)

    def gated_norm(
        self, x: Tensor, gates: Tensor, weight: Tensor, size: int, eps: float, gate_first: bool
    ) -> None:
        grid = (len(x), x.shape[1] // size)
        threads = min(_NORM_THREADS, size + -size % _WARP)
        self._gated_norm(grid, threads, x, gates, weight, size, eps, gate_first)

    @cached_property
    def _recurrent(self) -> Callable[[Recurrence], dict[str, RawKernel]]:
        gpu, dtype = self.gpu, self.dtype
        return cache(lambda shape: load_program(gpu, recurrent_program(dtype, shape), dtype))

    @cached_property
    def _gated_norm(self) -> RawKernel:
        return load_program(self.gpu, gated_norm_program(self.dtype), self.dtype)["gated_norm"]
