"""Launches the mixture-of-experts kernels.

The host never learns which experts the tokens chose, so every grid allows for the worst case.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ..experts import ClippedSwiglu, ExpertMlps, Routes, Routing
from ..interface import Kernels
from ..linear import Activation, Matrix, Stack
from .gpu import Gpu
from .matmul.launch import Picks
from .matmul.layouts import blocks_of
from .matmul.ways import linear_experts, tile_height
from .programs import experts_program
from .raw import RawKernel, load_program

_WARP = 32
_ROW_THREADS = 256


class CudaExperts(Kernels):
    """The expert operations of `CudaKernels`."""

    gpu: Gpu
    batch_invariant: bool

    def stack(self, matrices: Iterable[Matrix], count: int) -> Stack:
        views: list[Matrix] = []
        for expert, matrix in enumerate(matrices):
            if not views:
                data = matrix.data.new_empty(count, *matrix.data.shape)
                bias = None if matrix.bias is None else matrix.bias.new_empty(count, matrix.outputs)
            elif _placements(matrix) != _placements(views[0]):
                raise ValueError(
                    f"expert {expert} is not quantised in the same way as expert 0, which on CUDA "
                    "all experts of a layer must be"
                )
            view = replace(matrix, data=data[expert].copy_(matrix.data))
            if bias is not None and matrix.bias is not None:
                view = replace(view, bias=bias[expert].copy_(matrix.bias))
            views.append(view)
        return Stack(tuple(views), data, bias)

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        out: Routes,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        self._experts["route"](
            (len(logits),),
            _whole_warps(routing.experts),
            *(logits, bias, scales, routing.experts, routing.chosen, routing.scores == "softmax"),
            *(routing.normalise, routing.scale, routing.groups, routing.kept_groups),
            *(out.experts, out.weights),
        )

    def mix_experts(self, x: Tensor, routes: Routes, mlps: ExpertMlps, out: Tensor) -> None:
        if not len(x):
            return
        tiles = self._sorted(routes.experts, len(mlps.up.matrices))
        inner = self.gpu.empty(routes.experts.numel(), mlps.inner_size, dtype=self.dtype)
        linear_experts(self.gpu, x, tiles, mlps.up, mlps.activation, inner, self.batch_invariant)
        self._contract(inner, tiles, routes, mlps.down, out)

    def expand_experts(
        self,
        x: Tensor,
        routes: Routes,
        up: Stack,
        activation: Activation | ClippedSwiglu,
        inner: Tensor,
    ) -> None:
        if len(x):
            tiles = self._sorted(routes.experts, len(up.matrices))
            linear_experts(self.gpu, x, tiles, up, activation, inner, self.batch_invariant)

    def contract_experts(self, inner: Tensor, routes: Routes, down: Stack, out: Tensor) -> None:
        if len(out):
            tiles = self._sorted(routes.experts, len(down.matrices))
            self._contract(inner, tiles, routes, down, out)

    def add_routed(self, shared: Tensor, gate: Tensor | None, routed: Tensor) -> None:
        self._over_rows("add_routed", shared, shared, gate, routed)

    @cached_property
    def _experts(self) -> dict[str, RawKernel]:
        return load_program(self.gpu, experts_program(self.dtype), self.dtype)

    def _sorted(self, experts: Tensor, count: int) -> Picks:
        """Sort the tokens' picks by expert, and cut them into tiles for the grouped matmul."""
        picks = experts.numel()
        tokens, chosen = experts.shape
        rows = tile_height(tokens, chosen, count, self.dtype)
        used = min(count, picks)  # the most experts that can have a pick
        tile_count = used + (picks - used) // rows
        order = self.gpu.empty(picks, dtype=torch.int32)
        tiles = self.gpu.empty(tile_count, 3, dtype=torch.int32)
        threads = _whole_warps(max(count, min(picks // 4, 1024)))
        self._experts["sort_picks"]((1,), threads, experts, picks, rows, tile_count, order, tiles)
        return Picks(experts, order, tiles, rows, partial(self._sorted, count=count))

    def _contract(
        self, inner: Tensor, tiles: Picks, routes: Routes, down: Stack, out: Tensor
    ) -> None:
        """Run each pick's down projection, then add up each token's weighted outputs."""
        outputs = self.gpu.empty(len(inner), out.shape[1], dtype=self.dtype)
        linear_experts(self.gpu, inner, tiles, down, None, outputs, self.batch_invariant)
        self._over_rows("add_picks", out, outputs, routes.weights, routes.weights.shape[1], out)

    def _over_rows(self, kernel: str, rows: Tensor, *values: object) -> None:
        """Launch an elementwise kernel with a thread for each element of `rows`."""
        tokens, width = rows.shape
        threads = min(_ROW_THREADS, _whole_warps(width))
        self._experts[kernel]((tokens, -(-width // threads)), threads, *values, width)


def _placements(matrix: Matrix) -> list[tuple[object, ...]]:
    return [block.placement for block in blocks_of(matrix)]


def _whole_warps(threads: int) -> int:
    return threads + -threads % _WARP
