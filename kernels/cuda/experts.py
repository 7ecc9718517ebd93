"""Experts on CUDA. The host never learns who chose what, so every grid allows for the worst."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..experts import ClippedSwiglu, ExpertMlps, Routes, Routing, Stack
from ..interface import Activation, Kernels, Matrix
from .expert_products import multiply_experts
from .gpu import Gpu
from .programs import experts_program
from .raw import RawKernel, load_program

_WARP = 32
_ROW_THREADS = 256
_NARROW_ROWS, _WIDE_ROWS = 16, 64  # of a tile
_TILE_COLUMNS = 64
_DEPTH_BYTES = 128  # of a row, in each step of a product


@dataclass(frozen=True)
class _Tiling:
    """The picks, sorted by expert and cut into tiles. `experts.cu` explains them."""

    order: Tensor
    tiles: Tensor
    rows: int


class CudaExperts(Kernels):
    gpu: Gpu

    def stack(self, matrices: Iterable[Matrix], count: int) -> Stack:
        views: list[Matrix] = []
        for expert, matrix in enumerate(matrices):
            if not views:
                data = matrix.data.new_empty(count, *matrix.data.shape)
                bias = None if matrix.bias is None else matrix.bias.new_empty(count, matrix.outputs)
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
        picks, chosen = routes.experts.numel(), routes.experts.shape[1]
        tiling = self._sorted(routes.experts, len(mlps.up.matrices))
        inner = self.gpu.empty(picks, mlps.inner_size, dtype=self.dtype)
        outputs = self.gpu.empty(picks, out.shape[1], dtype=self.dtype)
        self._multiply(x, tiling, mlps.up, mlps.activation, inner)
        self._multiply(inner, tiling, mlps.down, None, outputs)
        self._over_rows("add_picks", out, outputs, routes.weights, chosen, out)

    def add_routed(self, shared: Tensor, gate: Tensor | None, routed: Tensor) -> None:
        self._over_rows("add_routed", shared, shared, gate, routed)

    @cached_property
    def _experts(self) -> dict[str, RawKernel]:
        return load_program(self.gpu, experts_program(self.dtype), self.dtype)

    def _sorted(self, experts: Tensor, count: int) -> _Tiling:
        picks = experts.numel()
        rows = _WIDE_ROWS if picks > count * _NARROW_ROWS else _NARROW_ROWS
        used = min(count, picks)
        tile_count = used + (picks - used) // rows
        order = self.gpu.empty(picks, dtype=torch.int32)
        tiles = self.gpu.empty(tile_count, 3, dtype=torch.int32)
        threads = _whole_warps(max(count, min(picks // 4, 1024)))
        self._experts["sort_picks"]((1,), threads, experts, picks, rows, tile_count, order, tiles)
        return _Tiling(order, tiles, rows)

    def _multiply(
        self,
        x: Tensor,
        tiling: _Tiling,
        stack: Stack,
        activation: Activation | ClippedSwiglu | None,
        out: Tensor,
    ) -> None:
        """`out` has a row for each pick, and `x` one for each pick or for each token."""
        picks, outputs = out.shape
        clip = activation if isinstance(activation, ClippedSwiglu) else None
        self.gpu.launch_triton(
            multiply_experts,
            (len(tiling.tiles) * -(-outputs // _TILE_COLUMNS),),
            *(x, x.stride(0), picks // len(x), stack.data, stack.bias, x.shape[1], outputs),
            *(tiling.order, tiling.tiles, out),
            *((float(clip.alpha), float(clip.limit)) if clip else (0.0, 0.0)),
            KIND="clipped" if clip else activation or "none",
            GATED=stack.matrices[0].outputs > outputs,
            ROWS=tiling.rows,
            COLUMNS=_TILE_COLUMNS,
            DEPTH=_DEPTH_BYTES // self.dtype.itemsize,
        )

    def _over_rows(self, kernel: str, rows: Tensor, *values: object) -> None:
        tokens, width = rows.shape
        threads = min(_ROW_THREADS, _whole_warps(width))
        self._experts[kernel]((tokens, -(-width // threads)), threads, *values, width)


def _whole_warps(threads: int) -> int:
    return threads + -threads % _WARP
