"""Multiplies in FP8, for weights whose checkpoint was made for inputs in FP8."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gpu import Gpu
from ..overlap import await_inputs
from . import launch
from .kernels import activated
from .launch import Matmul
from .layouts import BAND, FP8_BLOCK
from .tilings import Tiling

_PROGRAM_WIDTH = 4096  # the inputs that one program rounds, unless they all share a scale
_SCALES_IN_A_PACK = 4  # cuBLAS reads block scales 16 bytes at a time.


@triton.jit(do_not_specialize=["scales_stride"])
def round_to_fp8(
    x,
    x_stride,
    inputs,
    static_scale,  # or None, to scale each group by its largest value
    out,
    scales,
    scales_stride,
    GATING: tl.constexpr,  # or None. Each row of `x` then has a second half, to multiply by.
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,  # of a group
    OVERLAP: tl.constexpr = False,
):
    """Round some groups of one row, and write their scales."""
    await_inputs(OVERLAP)
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = columns < inputs
    x += row * x_stride + columns
    values = tl.load(x, inside, 0.0).to(tl.float32)
    if GATING is not None:
        values = activated(values, tl.load(x + inputs, inside, 0.0).to(tl.float32), 0, 0, GATING)
    if static_scale is None:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-12) / 448.0
    else:
        scale = tl.zeros([GROUPS], tl.float32) + static_scale
    tl.store(scales + groups * scales_stride + row, scale, groups * WIDTH < inputs)
    values *= (1 / scale)[:, None]
    tl.store(out + row * inputs + columns, values.to(tl.float8e4nv), inside)  # This saturates.


def multiply(gpu: Gpu, matmul: Matmul, tiling: Tiling) -> None:
    """Run a matmul with our own kernel."""
    x, scales = _rounded(gpu, matmul, slice(None))
    launch.multiply(gpu, matmul._replace(x=x), tiling, x_scales=scales)


def library_fits(gpu: Gpu, matmul: Matmul) -> bool:
    """Return whether `torch._scaled_mm` takes this matmul."""
    x, _, _, block, out, picks, *_ = matmul
    if picks or out.dtype != x.dtype or not out.is_contiguous() or block.outputs % BAND:
        return False
    if not block.layout.group_scales:
        return True
    whole_packs = x.shape[1] % (FP8_BLOCK * _SCALES_IN_A_PACK) == 0
    return gpu.capability == (9, 0) and block.library_scales is not None and whole_packs


def library_multiply(gpu: Gpu, matmul: Matmul) -> None:
    """Run a matmul with `torch._scaled_mm`."""
    x, data, bias, block, out, *_ = matmul
    rows, inputs = x.shape
    weight = block.rows_as(torch.float8_e4m3fn, data, inputs)
    weight_scales = block.scales_for_library(data, inputs)
    pieces = [slice(rows)]
    if block.layout.group_scales and (spare := rows % _SCALES_IN_A_PACK):
        # A second call overlaps the first, to reach the end.
        pieces = [slice(rows - spare), slice(rows - _SCALES_IN_A_PACK, rows)]
    for piece in pieces:
        values, scales = _rounded(gpu, matmul, piece)
        gpu.scaled_matmul(values, scales.T, weight, weight_scales, bias, out[piece])


def static_scale(matmul: Matmul) -> float | None:
    """Return the inputs' fixed scale. Experts ignore theirs, since they share a token's inputs."""
    scheme = matmul.block.activations
    return None if matmul.picks or not scheme else scheme.static_scale


def _rounded(gpu: Gpu, matmul: Matmul, piece: slice) -> tuple[Tensor, Tensor]:
    """Return some rows of a matmul's inputs in FP8, and their scales `[groups, rows]`."""
    x = (matmul.gating.halves if matmul.gating else matmul.x)[piece]
    rows, inputs = len(x), matmul.x.shape[1]
    grouped = matmul.block.layout.group_scales
    width = FP8_BLOCK if grouped else triton.next_power_of_2(inputs)
    groups = _PROGRAM_WIDTH // width if grouped else 1
    out = gpu.empty(rows, inputs, dtype=torch.float8_e4m3fn)
    scales = gpu.empty(-(-inputs // width), rows)
    gpu.launch_triton(
        round_to_fp8,
        (rows, -(-len(scales) // groups)),
        *(x, x.stride(0), inputs, static_scale(matmul), out, scales, rows),
        GATING=matmul.gating and matmul.gating.kind,
        GROUPS=groups,
        WIDTH=width,
        num_warps=min(16, max(4, groups * width // 1024)),
    )
    return out, scales
