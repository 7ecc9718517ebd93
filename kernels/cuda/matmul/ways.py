"""The matmuls of the CUDA back end. Each lists its ways for the tuner, and runs the chosen one."""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...experts import ClippedSwiglu
from ...linear import Activation, Matrix, Stack
from ..gpu import Gpu
from ..tuning import row_range
from . import few_rows, fp8, launch, persistent, tilings
from .launch import Gating, Matmul, Picks
from .layouts import WHOLE_ROW, Block, Layout, blocks_of
from .trials import Way, trial

_FEW_ROWS = 16  # Up to here a matmul only waits for its weights, so FP8 inputs gain nothing.
_FEW_PLAIN_ROWS = 8  # Up to here our own kernel can beat cuBLAS on 16-bit weights.
_SPLIT_ROWS = 64  # Up to here the invariant mode gives each segment a program of its own.
_WIDENED_ROWS = 256  # From here on, widening a whole weight first can pay.
_WIDENED_BYTES = 256 << 20  # A larger weight is widened in pieces.
_FIRST_WITH_FP8 = (8, 9)


def linear(gpu: Gpu, x: Tensor, matrix: Matrix, out: Tensor, invariant: bool) -> None:
    """Implement `Kernels.linear`."""
    blocks = blocks_of(matrix)
    for block in blocks:
        bias, target = matrix.bias, out
        if len(blocks) > 1:
            bias, target = _outputs_of(block, bias), out[:, block.first :][:, : block.outputs]
        ordered = launch.ordered(gpu, x, matrix.data, block)
        _run(gpu, Matmul(ordered, matrix.data, bias, block, target), invariant)


def expand(gpu: Gpu, x: Tensor, matrix: Matrix, kind: Activation, out: Tensor) -> bool:
    """Multiply by a gate and an up projection, and apply the activation in the same launch.

    Return False, having done nothing, unless that saves time.
    """
    block, *others = blocks_of(matrix)
    if others or len(x) > _FEW_ROWS:
        return False
    ordered = launch.ordered(gpu, x, matrix.data, block)
    _run(gpu, Matmul(ordered, matrix.data, matrix.bias, block, out, activation=kind), False)
    return True


def contract(gpu: Gpu, gating: Gating, matrix: Matrix, out: Tensor) -> bool:
    """Multiply a gated activation by a matrix, in one pass with rounding it to FP8.

    Return False, having done nothing, unless the inputs may be rounded.
    """
    block, *others = blocks_of(matrix)
    gate = gating.halves[:, : matrix.inputs]
    matmul = Matmul(gate, matrix.data, matrix.bias, block, out, gating=gating)
    if others or block.order is not None or not _may_round(gpu, matmul, len(out)):
        return False
    _run(gpu, matmul, False)
    return True


def linear_heads(gpu: Gpu, x: Tensor, stack: Stack, out: Tensor) -> None:
    """Implement `Kernels.linear_heads` in the batch-invariant mode."""
    [block] = blocks_of(stack.matrices[0])
    tiling = tilings.for_splitting(block, x.dtype, len(x))
    launch.multiply(gpu, Matmul(x, stack.data, stack.bias, block, out), tiling)


def linear_experts(
    gpu: Gpu,
    x: Tensor,
    picks: Picks,
    stack: Stack,
    activation: Activation | ClippedSwiglu | None,
    out: Tensor,
    invariant: bool,
) -> None:
    """Multiply each pick by its expert's matrix, and apply any activation.

    `out` has a row for each pick. `x` has one for each pick or one for each token.
    """

    def run(block: Block, out: Tensor, activation: Activation | ClippedSwiglu | None) -> None:
        ordered = launch.ordered(gpu, x, stack.data, block, picks.experts)
        bias = _outputs_of(block, stack.bias)
        _run(gpu, Matmul(ordered, stack.data, bias, block, out, picks, activation), invariant)

    blocks = blocks_of(stack.matrices[0])
    if len(blocks) == 1:
        run(blocks[0], out, activation)
        return
    sums = gpu.empty(len(out), stack.matrices[0].outputs)
    for block in blocks:
        run(block, sums[:, block.first :][:, : block.outputs], None)
    launch.finish(gpu, sums[None], activation, out)


def embed(gpu: Gpu, tokens: Tensor, table: Matrix, scale: float, out: Tensor) -> None:
    """Implement `Kernels.embed` for a quantised table."""
    for block in blocks_of(table):
        launch.widen(gpu, table.data, block, block.first, out, tokens, scale)


def tile_height(tokens: int, chosen: int, experts: int, dtype: torch.dtype) -> int:
    """Return the most picks of one expert that a tile should take."""
    if tokens <= 2:  # A token picks an expert only once.
        return 2
    mean = row_range(tokens) * chosen / experts
    if mean <= 16 or dtype == torch.float32:
        return 8 if mean <= 4 else 16
    return 64 if mean <= 64 else 128


class _Choice(NamedTuple):
    """All that the tuner needs for a range of shapes, which is worked out once."""

    operation: str
    shape: str
    ways: dict[str, Way]


_CHOICES: dict[object, _Choice] = {}


def _run(gpu: Gpu, matmul: Matmul, invariant: bool) -> None:
    x, _, bias, block, out, picks, activation, gating = matmul
    quantised = block.layout.kind != "plain"
    rows = row_range(len(picks.experts if picks else x))
    key = (
        *(gpu.processors, gpu.capability, gpu.warp_groups, invariant),
        *(block.layout, block.outputs, bias is None, x.shape[1], x.dtype, out.dtype, rows),
        picks and (picks.height, picks.experts.shape[1], len(matmul.data)),
        *(activation, gating and gating.kind),
        persistent.fits(gpu, matmul) if invariant else few_rows.fits(matmul),
        block.activations and (not fp8.static_scale(matmul), fp8.library_fits(gpu, matmul)),
    )
    if key not in _CHOICES:
        ways = _expert_ways if picks else _linear_ways
        _CHOICES[key] = _Choice(*_names(matmul, rows), ways(gpu, matmul, rows, invariant))
    operation, shape, found = _CHOICES[key]
    if quantised and "widened" in found:
        # The peak of memory is measured on the largest step, which may choose another way than a
        # smaller one. So every step that could widen takes that memory for a moment.
        _scratch(gpu, matmul)
    gpu.tuner.choose(operation, shape, found, partial(trial, gpu, matmul))(gpu, matmul)


def _linear_ways(gpu: Gpu, matmul: Matmul, rows: int, invariant: bool) -> dict[str, Way]:
    """Return the ways for up to `rows` rows, with the likely winner first."""
    x, block = matmul.x, matmul.block
    if invariant:
        segments = tilings.fixed_segments(gpu, block, x.shape[1])
        tall = tilings.for_persistent(gpu, rows, block.outputs)
        if tall and segments == 1 and persistent.fits(gpu, matmul):
            return {f"persistent, {tall.name}": partial(persistent.multiply, tiling=tall)}
        folds = segments > 1 and rows > _SPLIT_ROWS
        return _tiled(tilings.for_rows(gpu, block, x.dtype, rows, segments, folds), segments, folds)
    if matmul.activation:
        return _expanding_ways(gpu, matmul, rows)
    if matmul.gating:
        rounding = _fp8_ways(gpu, matmul, rows)
        usual = _linear_ways(gpu, matmul._replace(gating=None), rows, invariant)
        return {name: rounding.get(name) or partial(_gated_first, usual[name]) for name in usual}
    tiling = tilings.for_splitting(block, x.dtype, rows)
    programs = tiling.programs(rows, block.outputs)
    tiled = _tiled(tiling, tilings.filling_segments(gpu, programs, x.shape[1]))
    if block.layout.kind == "plain":
        raw = _few_rows_ways(matmul, rows) if rows <= _FEW_PLAIN_ROWS else {}
        return {"cuBLAS": _cublas} | raw | tiled
    ways = _fp8_ways(gpu, matmul, rows)
    if rows <= few_rows.MAX_ROWS:
        raw = _few_rows_ways(matmul, rows)
        return raw | tiled | ways if rows <= _FEW_ROWS else tiled | raw | ways
    if rows < _WIDENED_ROWS:
        return tiled | ways
    widened: dict[str, Way] = {"widened": _widened}
    return ways | (tiled | widened if rows == _WIDENED_ROWS else widened | tiled)


def _expanding_ways(gpu: Gpu, matmul: Matmul, rows: int) -> dict[str, Way]:
    """Return the ways for a few rows with a gated activation. Only some can apply it themselves."""
    usual = _linear_ways(gpu, matmul._replace(activation=None), rows, False)
    raw = _few_rows_ways(matmul, rows)
    ways = {name: raw.get(name) or partial(_activated_after, usual[name]) for name in usual}
    tiling = tilings.for_splitting(matmul.block, matmul.x.dtype, rows)
    programs = tiling.programs(rows, matmul.block.outputs)
    if tilings.filling_segments(gpu, programs, matmul.x.shape[1]) == 1:
        ways |= _tiled(tiling)
    return ways


def _expert_ways(gpu: Gpu, matmul: Matmul, _: int, invariant: bool) -> dict[str, Way]:
    assert matmul.picks
    height = matmul.picks.height
    usual, *others = tilings.for_experts(gpu, matmul.block, matmul.x.dtype, height)
    ways = _tiled(usual)
    if invariant:
        return ways
    for tiling in others:
        ways |= _tiled(tiling)
    if matmul.block.layout.kind == "plain":
        return ways | _few_rows_ways(matmul, height) if height <= _FEW_PLAIN_ROWS else ways
    if height <= _FEW_ROWS:
        return _few_rows_ways(matmul, height) | ways
    return _fp8_ways(gpu, matmul, height) | ways


def _tiled(tiling: tilings.Tiling, segments: int = 1, folds: bool = False) -> dict[str, Way]:
    way = partial(launch.multiply, tiling=tiling, segments=segments, folds=folds)
    return {f"Triton, {tiling.name}": way}


def _few_rows_ways(matmul: Matmul, rows: int) -> dict[str, Way]:
    found = few_rows.tilings(rows, matmul.x.shape[1]) if few_rows.fits(matmul) else []
    return {f"few rows, {each.name}": partial(few_rows.multiply, tiling=each) for each in found}


def _fp8_ways(gpu: Gpu, matmul: Matmul, rows: int) -> dict[str, Way]:
    """Return the ways that round the inputs to FP8, if the checkpoint and the card allow that."""
    if not _may_round(gpu, matmul, rows):
        return {}
    ways: dict[str, Way] = {}
    if fp8.library_fits(gpu, matmul):
        ways["torch._scaled_mm"] = fp8.library_multiply
    tiling = tilings.for_fp8(matmul.block, rows)
    return ways | {f"Triton in FP8, {tiling.name}": partial(fp8.multiply, tiling=tiling)}


def _may_round(gpu: Gpu, matmul: Matmul, rows: int) -> bool:
    allowed = matmul.block.activations is not None and gpu.capability >= _FIRST_WITH_FP8
    return allowed and rows > _FEW_ROWS and matmul.x.dtype != torch.float32


def _activated_after(way: Way, gpu: Gpu, matmul: Matmul) -> None:
    halves = gpu.empty(len(matmul.out), matmul.block.outputs, dtype=matmul.out.dtype)
    way(gpu, matmul._replace(out=halves, activation=None))
    launch.finish(gpu, halves[None], matmul.activation, matmul.out)


def _gated_first(way: Way, gpu: Gpu, matmul: Matmul) -> None:
    assert matmul.gating
    x = gpu.empty(*matmul.x.shape, dtype=matmul.x.dtype)
    launch.finish(gpu, matmul.gating.halves[None], matmul.gating.kind, x)
    way(gpu, matmul._replace(x=x, gating=None))


def _cublas(gpu: Gpu, matmul: Matmul) -> None:
    x, data, bias, block, out, *_ = matmul
    gpu.matmul(x, block.rows_as(x.dtype, data, x.shape[1]), bias, out)


def _widened(gpu: Gpu, matmul: Matmul) -> None:
    """Widen the weight into scratch memory, and multiply by that with cuBLAS."""
    x, data, bias, block, out, *_ = matmul
    scratch = _scratch(gpu, matmul)
    for first in range(0, block.outputs, len(scratch)):
        weight = scratch[: block.outputs - first]
        outputs = slice(first, first + len(weight))
        launch.widen(gpu, data, block, -first, weight)
        gpu.matmul(x, weight, None if bias is None else bias[outputs], out[:, outputs])


def _scratch(gpu: Gpu, matmul: Matmul) -> Tensor:
    """Allocate room for a block's widened weights, or for the largest of its even pieces."""
    x, outputs = matmul.x, matmul.block.outputs
    pieces = -(-outputs * x.shape[1] * x.itemsize // _WIDENED_BYTES)
    rows = -(-outputs // pieces)
    return gpu.empty(min(outputs, rows + -rows % 256), x.shape[1], dtype=x.dtype)


def _outputs_of(block: Block, bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias[..., block.first :][..., : block.outputs]


def _names(matmul: Matmul, rows: int) -> tuple[str, str]:
    """Return the tuner's names for the operation and for its range of shapes."""
    x, data, bias, block, out, picks, activation, gating = matmul
    operation = f"{'experts' if picks else 'linear'}, {_format_name(block.layout)}"
    details = {
        "bias": bias is not None,
        "float32 result": out.dtype != x.dtype,
        "FP8 inputs": block.activations,
        "clipped" if isinstance(activation, ClippedSwiglu) else activation: activation,
        gating and f"after {gating.kind}": gating,
        picks and f"{picks.experts.shape[1]} of {len(data)}": picks,
    }
    shape = f"{rows} x {x.shape[1]} to {block.outputs}"
    return operation, ", ".join([shape, *(str(name) for name, on in details.items() if on)])


@cache
def _format_name(layout: Layout) -> str:
    if layout.kind == "plain":
        return "unquantised"
    factors = (
        f"{number} per {'row' if span == WHOLE_ROW else span}"
        for number, span in zip(layout.numbers, layout.spans, strict=True)
    )
    return f"{layout.low_bits + layout.high_bits}-bit {layout.kind} with {', '.join(factors)}"
