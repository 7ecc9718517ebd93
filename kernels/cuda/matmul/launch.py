"""Launches the Triton matmuls of `kernels.py`, choosing their tiles and split-K segments."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...experts import ClippedSwiglu
from ...linear import Activation, Matrix, Stack
from ..gpu import Gpu
from .dequantise import embed_block, reorder
from .kernels import finish, multiply
from .layouts import DEPTH, Block, blocks_of

_MAX_SEGMENTS = 8
_LEAST_SEGMENT = 4 * DEPTH  # in a shorter segment, Triton's pipeline never fills
_PROGRAMS_PER_PROCESSOR = 2  # inputs are split until a tile of rows gives each SM this many
_ROW_WIDTH = 512  # the columns of a program that works within one row
_EMBEDDED_ROWS = 16


class Tiling(NamedTuple):
    """The shape of one program's tile, and Triton's launch options for it."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


_NARROW = Tiling(16, 64, DEPTH, 4, 4)
_MEDIUM = Tiling(64, 64, 64, 4, 4)
_WIDE = Tiling(128, 128, 64, 8, 3)
_FLOAT32 = Tiling(16, 64, 32, 4, 2)  # float32 does not run on the tensor cores


@dataclass(frozen=True)
class Picks:
    """The tokens' choices of experts, as `sort_picks` in `experts.cu` sorted and tiled them."""

    experts: Tensor
    order: Tensor
    tiles: Tensor
    tiling: Tiling


def choose_tiling(rows: float, dtype: torch.dtype) -> Tiling:
    """Return the tiling for a matrix that multiplies about this many rows."""
    if dtype == torch.float32:
        return _FLOAT32
    if rows <= _NARROW.rows:
        return _NARROW
    return _MEDIUM if rows <= _WIDE.rows else _WIDE


def linear(gpu: Gpu, x: Tensor, matrix: Matrix, out: Tensor, invariant: bool) -> None:
    """Implement `Kernels.linear` for a quantised matrix, or in the batch-invariant mode."""
    tiling = choose_tiling(len(x), x.dtype)
    bias = None if matrix.bias is None else matrix.bias[None]
    stack = Stack((matrix,), matrix.data[None], bias)
    for block in blocks_of(matrix):
        ordered = _ordered(gpu, x, stack, block)
        target = out[:, block.first :][:, : block.outputs]
        segment = _segment(gpu, block.outputs, matrix.inputs)
        segments = -(-matrix.inputs // segment)
        if segments > 1 and len(x) <= _MEDIUM.rows:
            sums = gpu.empty(segments, *target.shape)
            _multiply(gpu, ordered, stack, block, sums, tiling, segment=segment)
            _finish(gpu, sums, None, target)
        else:
            folded = segment if invariant and segments > 1 else None
            _multiply(gpu, ordered, stack, block, target[None], tiling, segment=folded)


def linear_heads(gpu: Gpu, x: Tensor, stack: Stack, out: Tensor) -> None:
    """Implement `Kernels.linear_heads` in the batch-invariant mode."""
    [block] = blocks_of(stack.matrices[0])
    _multiply(gpu, x, stack, block, out.transpose(0, 1), choose_tiling(len(x), x.dtype))


def linear_experts(
    gpu: Gpu,
    x: Tensor,
    picks: Picks,
    stack: Stack,
    activation: Activation | ClippedSwiglu | None,
    out: Tensor,
) -> None:
    """Multiply each pick by its expert's matrix, and apply any activation.

    `out` has a row for each pick. `x` has one for each pick or one for each token.
    """
    blocks = blocks_of(stack.matrices[0])
    if len(blocks) == 1:
        ordered = _ordered(gpu, x, stack, blocks[0], picks.experts)
        _multiply(gpu, ordered, stack, blocks[0], out[None], picks.tiling, picks, activation)
        return
    sums = gpu.empty(1, len(out), stack.matrices[0].outputs)
    for block in blocks:
        ordered = _ordered(gpu, x, stack, block, picks.experts)
        target = sums[..., block.first :]
        _multiply(gpu, ordered, stack, block, target[..., : block.outputs], picks.tiling, picks)
    _finish(gpu, sums, activation, out)


def embed(gpu: Gpu, tokens: Tensor, table: Matrix, scale: float, out: Tensor) -> None:
    """Implement `Kernels.embed` for a quantised table."""
    for block in blocks_of(table):
        order = None if block.order is None else table.data[block.order :].view(torch.int32)
        gpu.launch_triton(
            embed_block,
            (-(-len(out) // _EMBEDDED_ROWS), -(-table.inputs // DEPTH)),
            *(tokens, len(out), table.data.view(out.dtype), block.planes, block.rows),
            *(block.first, block.outputs, table.inputs, order, float(scale), out, out.stride(0)),
            LAYOUT=block.layout,
            ROWS=_EMBEDDED_ROWS,
        )


def _segment(gpu: Gpu, outputs: int, inputs: int) -> int:
    """Return the inputs in a split-K segment, which depend only on the weight and the GPU."""
    wanted = gpu.processors * _PROGRAMS_PER_PROCESSOR // -(-outputs // _NARROW.columns)
    count = max(1, min(_MAX_SEGMENTS, wanted, inputs // _LEAST_SEGMENT))
    return -(-inputs // (count * DEPTH)) * DEPTH


def _ordered(
    gpu: Gpu, x: Tensor, stack: Stack, block: Block, experts: Tensor | None = None
) -> Tensor:
    """Return `x` with its columns in the block's act-order, or unchanged if there is none."""
    if block.order is None:
        return x
    picks = len(x) if experts is None else experts.numel()
    inputs = x.shape[1]
    order = stack.data[:, block.order :].view(torch.int32)
    out = gpu.empty(picks, inputs, dtype=x.dtype)
    gpu.launch_triton(
        reorder,
        (picks, -(-inputs // _ROW_WIDTH)),
        *(x, x.stride(0), picks // len(x), experts, order, order.stride(0), inputs, out),
        WIDTH=_ROW_WIDTH,
    )
    return out


def _multiply(
    gpu: Gpu,
    x: Tensor,
    stack: Stack,
    block: Block,
    out: Tensor,
    tiling: Tiling,
    picks: Picks | None = None,
    activation: Activation | ClippedSwiglu | None = None,
    segment: int | None = None,
) -> None:
    """Launch the matmul of one block.

    `out` is `[segments, rows, outputs]`, or `[heads, rows, outputs]` if `x` is `[rows, heads,
    inputs]`.
    """
    layers, rows, outputs = out.shape
    inputs = x.shape[-1]
    by_head = x.ndim == 3
    data = stack.data.view(x.dtype)
    gated = block.outputs > outputs
    bias = None if stack.bias is None else stack.bias[:, block.first :]
    tiles = len(picks.tiles) if picks else -(-rows // tiling.rows)
    bands = -(-outputs // (tiling.columns // 2 if gated else tiling.columns))
    kind, *clip = _activation(activation)
    gpu.launch_triton(
        multiply,
        (tiles * bands, *((1, layers) if by_head else (layers, 1))),
        *(x, x.stride(0), x.stride(1) if by_head else 0, rows, rows // len(x)),
        *((picks.order, picks.tiles) if picks else (None, None)),
        *(data, data.stride(0), block.planes, block.rows),
        *(bias, 0 if bias is None else bias.stride(0)),
        *(inputs, outputs, segment or inputs),
        *(out, out.stride(1), out.stride(0) if layers > 1 else 0, *clip),
        LAYOUT=block.layout,
        KIND=kind,
        GATED=gated,
        FOLDS=segment is not None and layers == 1,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=False,  # fusion might differ between two tilings
    )


def _finish(
    gpu: Gpu, sums: Tensor, activation: Activation | ClippedSwiglu | None, out: Tensor
) -> None:
    """Add up the segments in `sums`, apply any activation, and write the result to `out`."""
    rows, outputs = out.shape
    kind, *clip = _activation(activation)
    gpu.launch_triton(
        finish,
        (rows, -(-outputs // _ROW_WIDTH)),
        *(sums, len(sums), outputs, out, out.stride(0), *clip),
        KIND=kind,
        GATED=sums.shape[2] > outputs,
        WIDTH=_ROW_WIDTH,
    )


def _activation(activation: Activation | ClippedSwiglu | None) -> tuple[str, float, float]:
    """Return the activation's name, and the alpha and limit of a clipped SwiGLU."""
    if isinstance(activation, ClippedSwiglu):
        return "clipped", float(activation.alpha), float(activation.limit)
    return activation or "none", 0.0, 0.0
