"""Launches `few_rows.cu`, which multiplies a few rows by a weight of any format."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from ..gpu import Gpu
from ..programs import ACTIVATIONS, few_rows_program
from ..raw import RawKernel, load_program
from . import launch
from .launch import Matmul
from .layouts import BAND, DEPTH, WHOLE_ROW, Block, Layout

MAX_ROWS = 32
_WARP = 32
_OCTET = 8
_PACK_BYTES = 16
_LEAST_GROUP = 16
_MAX_GRID_HEIGHT = 65535
_MOST_PREFETCHED_STEPS = 128
_PREFETCHED_BYTES = 16 << 20  # of a weight, which wait in the L2 cache until its inputs are ready
# The kernel's names for kinds of code and types of factor. It relies on the order of the first 3.
_NUMBERS = ("float32", "float16", "bfloat16", "int8", "e4m3", "e8m0")
_NAMES = (*_NUMBERS, "e2m1", "integer", "table", "plain")
_LOADED: WeakKeyDictionary[Gpu, dict[object, RawKernel]] = WeakKeyDictionary()


class WarpTiling(NamedTuple):
    """The work of one block."""

    rows: int  # 2, 4, or a multiple of 8
    bands: int  # of 16 outputs
    warps: int  # which share the inputs
    stages: int  # how many steps of 128 inputs a warp loads ahead

    @property
    def name(self) -> str:
        return "{} rows, {} bands, {} warps, {} stages".format(*self)


def tilings(rows: int, inputs: int) -> list[WarpTiling]:
    """Return the tilings to try for a number of rows that is a power of two.

    A second band shares the loads of `x`, which grow with the rows, and halves the blocks.
    """
    rows = min(max(rows, 2), 16)
    # A warp should have a few steps, or it spends its time on starting and ending.
    warps = 8 if inputs >= 32 * DEPTH else 4 if inputs >= 8 * DEPTH else 2
    fewer = max(2, warps // 2)
    if rows == 2:
        # With one warp for each band, all blocks of a large matrix are on the card at once.
        shapes = [(1, warps, 1), (1, warps, 2), (1, fewer, 1), (1, 2, 1), (1, 1, 1)]
    else:
        shapes = [(2, warps, 1), (2, fewer, 1)]
    return [WarpTiling(rows, *shape) for shape in dict.fromkeys(shapes)]


def fits(matmul: Matmul) -> bool:
    """Return whether the kernel takes this matmul's format, sizes and alignment."""
    x, block = matmul.x, matmul.block
    offsets = x.data_ptr() | (x.stride(0) | x.shape[1]) * x.itemsize
    padded = block.layout.kind != "plain" or block.outputs % BAND == x.shape[1] % DEPTH == 0
    return (
        padded
        and block.layout.group >= _LEAST_GROUP
        and block.rows <= BAND * _MAX_GRID_HEIGHT
        and x.itemsize == 2
        and offsets % _PACK_BYTES == 0
    )


def multiply(gpu: Gpu, matmul: Matmul, tiling: WarpTiling) -> None:
    """Run a matmul that `fits`. Any but a plain gated activation takes a second launch."""
    x, data, bias, block, out, picks, activation, _ = matmul
    inputs = x.shape[1]
    loaded = _LOADED.setdefault(gpu, {})
    gated = _gates(matmul)
    key = x.dtype, block.layout, tiling, picks is not None, inputs % DEPTH > 0, gated
    if key not in loaded:
        loaded[key] = load_program(gpu, program(*key), x.dtype)["multiply"]
    sums = gpu.empty(len(out), block.outputs) if activation and not gated else out
    outputs = sums.shape[1]
    tiles = len(picks.tiles) if picks else -(-len(x) // tiling.rows)
    planes = [plane // _PACK_BYTES for plane in (*block.planes, *[0] * 5)[:6]]
    loaded[key](
        (tiles, -(-outputs // (BAND * tiling.bands))),
        _WARP * tiling.warps * (1 + gated),
        *(x, len(out), len(out) // len(x)),
        *((picks.order, picks.tiles) if picks else (None, None)),
        *(data.view(torch.int32), *planes, inputs, outputs, _prefetched(block)),
        *(ACTIVATIONS.index(activation) if gated else 0, bias),
        *((sums, None) if sums.dtype == x.dtype else (None, sums)),
    )
    if sums is not out:
        launch.finish(gpu, sums[None], activation, out)


def _gates(matmul: Matmul) -> bool:
    """Return whether the kernel itself applies the matmul's activation."""
    outputs = matmul.out.shape[1]
    halves = matmul.block.outputs > outputs and outputs % BAND == 0
    return halves and matmul.activation in ACTIVATIONS


def _prefetched(block: Block) -> int:
    """Return how many of each row's inputs to ask for at the start."""
    step_bytes = block.rows * DEPTH * _bits(block.layout) // 8
    return min(max(1, _PREFETCHED_BYTES // step_bytes), _MOST_PREFETCHED_STEPS) * DEPTH


def _bits(layout: Layout) -> int:
    return layout.low_bits + layout.high_bits or 16


def program(
    dtype: torch.dtype,
    layout: Layout,
    tiling: WarpTiling,
    experts: bool = False,
    ragged: bool = False,
    gated: bool = False,
) -> str:
    """Return the kernel's source for one format and tiling."""
    values = {name.upper(): code for code, name in enumerate(_NAMES)} | {
        "KIND": _NAMES.index(layout.kind),
        "LOW_BITS": _bits(layout) - layout.high_bits,
        "HIGH_BITS": layout.high_bits,
        "CENTRE": layout.centre,
        "GROUP": layout.group,
        "GROUP_SCALES": layout.group_scales,
        "SCALES": layout.scales,
        "FACTORS": len(layout.spans),
        "WHOLE_ROW": WHOLE_ROW,
        "OCTETS": -(-tiling.rows // _OCTET),
        "SHARES": -(-_OCTET // tiling.rows),
        "BANDS": tiling.bands,
        "WARPS": tiling.warps,
        "STAGES": tiling.stages,
        "EXPERTS": int(experts),
        "RAGGED": int(ragged),
        "GATED": int(gated),
    }
    arrays = {
        "NUMBERS": [_NAMES.index(number) for number in layout.numbers] or [0],
        "SPANS": list(layout.spans) or [0],
    }
    values |= {f"TABLE_{at}": word for at, word in enumerate((*layout.table, 0, 0, 0, 0)[:4])}
    return few_rows_program(dtype, values, arrays, _WARP * tiling.warps * (1 + gated))
