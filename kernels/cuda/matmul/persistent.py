"""The batch-invariant matmul of many rows on Hopper, which loads tiles with the copy engine (TMA).

One program stays on each SM and takes tile after tile, so that it stores one while it loads the
next. It sums in the order of `kernels.multiply` with one segment, and gives the same bits.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gpu import Gpu
from .kernels import place_of
from .launch import Matmul
from .tilings import Tiling

_ALIGNMENT = 16  # The copy engine wants each row to begin at a multiple of this many bytes.


@triton.jit(do_not_specialize=["tiles"])
def multiply_tiles(x, weight, bias, out, tiles, outputs, inputs):
    """out = x @ weight.T + bias, given descriptors that have the shapes of their tiles."""
    ROWS: tl.constexpr = x.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    DEPTH: tl.constexpr = x.block_shape[1]
    bands = tl.cdiv(outputs, COLUMNS)
    for program in tl.range(tl.program_id(0), tiles * bands, tl.num_programs(0), flatten=True):
        tile, band = place_of(program, tiles, bands)
        sums = tl.zeros([COLUMNS, ROWS], tl.float32)
        for step in range(tl.cdiv(inputs, DEPTH)):
            values = x.load([tile * ROWS, step * DEPTH])
            sums = tl.dot(weight.load([band * COLUMNS, step * DEPTH]), values.T, sums)
        if bias is not None:
            columns = band * COLUMNS + tl.arange(0, COLUMNS)
            sums += tl.load(bias + columns, columns < outputs, 0.0).to(tl.float32)[:, None]
        out.store([tile * ROWS, band * COLUMNS], sums.T.to(out.dtype))


def fits(gpu: Gpu, matmul: Matmul) -> bool:
    """Return whether the kernel takes this matmul's card, types and alignment."""
    x, weight, _, _, out, *_ = matmul
    if gpu.capability != (9, 0) or x.itemsize != 2 or not x.dtype == weight.dtype == out.dtype:
        return False
    return not any((t.data_ptr() | t.stride(0) * t.itemsize) % _ALIGNMENT for t in (x, weight, out))


def multiply(gpu: Gpu, matmul: Matmul, tiling: Tiling) -> None:
    """Run a matmul that `fits`."""
    x, weight, bias, _, out, *_ = matmul
    rows, outputs = out.shape
    gpu.launch_triton(
        multiply_tiles,
        (min(gpu.processors, tiling.programs(rows, outputs)),),
        TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]),
        TensorDescriptor.from_tensor(weight, [tiling.columns, tiling.depth]),
        bias,
        TensorDescriptor.from_tensor(out, [tiling.rows, tiling.columns]),
        *(-(-rows // tiling.rows), outputs, x.shape[1]),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
