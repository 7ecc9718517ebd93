"""Launches the Triton kernels of `kernels.py` and `dequantise.py`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...experts import ClippedSwiglu
from ...linear import Activation
from ..gpu import Gpu
from . import kernels
from .dequantise import reorder, widen_rows
from .layouts import DEPTH, Block
from .tilings import Tiling

_ROW_WIDTH = 512  # the columns of a program that works within one row
_WIDENED_ROWS = 64


class Picks(NamedTuple):
    """The tokens' choices of experts, as `sort_picks` in `experts.cu` sorted and tiled them."""

    experts: Tensor
    order: Tensor
    tiles: Tensor
    height: int  # the most picks in a tile
    sort: Callable[[Tensor], "Picks"]  # does the same for other choices of the same shape


class Gating(NamedTuple):
    """Says that a matmul's inputs are `kind` of the first half of `halves`, times the second."""

    halves: Tensor  # contiguous
    kind: Activation


class Matmul(NamedTuple):
    """The operands of one block's matmul: out = activation(x @ block.T + bias).

    With `picks`, each pick has a row of `out`, and a row of `x` or its token's. If `x` and `out`
    have three dimensions, the second is the head. Each expert or head has a row of `data` and of
    `bias`. With `gating`, `x` is only a gate, and the inputs are yet to be worked out from it.
    """

    x: Tensor
    data: Tensor
    bias: Tensor | None  # the block's own
    block: Block
    out: Tensor
    picks: Picks | None = None
    activation: Activation | ClippedSwiglu | None = None
    gating: Gating | None = None


def multiply(
    gpu: Gpu,
    matmul: Matmul,
    tiling: Tiling,
    segments: int = 1,
    folds: bool = False,
    x_scales: Tensor | None = None,
) -> None:
    """Run a matmul whose inputs are split into up to `segments`.

    If it `folds`, one program takes them in turn. Otherwise a second launch adds their sums.
    `x_scales` goes with an `x` in FP8.
    """
    x, data, bias, block, out, picks, activation, _ = matmul
    rows, inputs, outputs = len(out), x.shape[-1], out.shape[-1]
    segment = -(-inputs // (segments * DEPTH)) * DEPTH
    segments = -(-inputs // segment)
    split = segments > 1 and not folds
    by_head = x.ndim == 3
    target = gpu.empty(segments, rows, outputs) if split else out
    layered = target.transpose(0, 1) if by_head else target if split else target[None]
    stacked = by_head or picks is not None
    gated = block.outputs > outputs
    tiles = len(picks.tiles) if picks else -(-rows // tiling.rows)
    bands = -(-outputs // (tiling.columns // 2 if gated else tiling.columns))
    kind, *clip = _activation(activation)
    gpu.launch_triton(
        kernels.multiply,
        (tiles * bands, *((1, len(layered)) if by_head else (len(layered), 1))),
        *(x, x.stride(0), x.stride(1) if by_head else 0),
        *(x_scales, 0 if x_scales is None else x_scales.stride(0), rows, rows // len(x)),
        *((picks.order, picks.tiles) if picks else (None, None)),
        *(data, data.stride(0) if stacked else 0, block.planes, block.rows),
        *(bias, bias.stride(0) if stacked and bias is not None else 0),
        *(inputs, outputs, segment),
        *(layered, layered.stride(1), layered.stride(0) if len(layered) > 1 else 0, *clip),
        LAYOUT=block.layout,
        KIND=kind,
        GATED=gated,
        FOLDS=segments > 1 and folds,
        RAGGED=inputs % tiling.depth > 0,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
        enable_fp_fusion=False,  # fusion might differ between two tilings
    )
    if split:
        finish(gpu, target, None, out)


def widen(
    gpu: Gpu,
    data: Tensor,
    block: Block,
    first: int,
    out: Tensor,
    tokens: Tensor | None = None,
    scale: float = 1.0,
) -> None:
    """Write weights to the rows of `out`, from a block whose first row has the number `first`.

    Row i gets the weights of the number `tokens[i]`, or of i, if the block has them. Only with
    `tokens` is an act-order undone.
    """
    rows, inputs = out.shape
    order = None if block.order is None or tokens is None else data[block.order :].view(torch.int32)
    gpu.launch_triton(
        widen_rows,
        (-(-rows // _WIDENED_ROWS), -(-inputs // DEPTH)),
        *(tokens, rows, data, block.planes, first, block.outputs, inputs, order),
        *(float(scale), out, out.stride(0)),
        LAYOUT=block.layout,
        ROWS=_WIDENED_ROWS,
    )


def ordered(
    gpu: Gpu, x: Tensor, data: Tensor, block: Block, experts: Tensor | None = None
) -> Tensor:
    """Return `x` with its columns in the block's act-order, or unchanged if there is none."""
    if block.order is None:
        return x
    picks = len(x) if experts is None else experts.numel()
    inputs = x.shape[1]
    order = data[..., block.order :].view(torch.int32)
    out = gpu.empty(picks, inputs, dtype=x.dtype)
    gpu.launch_triton(
        reorder,
        (picks, -(-inputs // _ROW_WIDTH)),
        *(x, x.stride(0), picks // len(x), experts, order, order.stride(0), inputs, out),
        WIDTH=_ROW_WIDTH,
    )
    return out


def finish(
    gpu: Gpu, sums: Tensor, activation: Activation | ClippedSwiglu | None, out: Tensor
) -> None:
    """Add up the segments in `sums`, apply any activation, and write the result to `out`."""
    rows, outputs = out.shape
    kind, *clip = _activation(activation)
    gpu.launch_triton(
        kernels.finish,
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
    return activation or "identity", 0.0, 0.0
