"""The shapes of tile for the Triton matmul, and how many segments its inputs are split into."""

from typing import NamedTuple

import torch

from ..gpu import Gpu
from .layouts import DEPTH, Block

_MAX_SEGMENTS = 8
_LEAST_SEGMENT = 4 * DEPTH  # In a shorter segment, Triton's pipeline never fills.
_FULL = 0.9  # A launch fills the card if it has this many programs for each SM.


class Tiling(NamedTuple):
    """The shape of one program's tile, and Triton's launch options for it.

    Each has at least 64 columns and 4 warps, so that all take the same matrix instruction.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return "{} x {} x {}, {} warps, {} stages".format(*self)

    def programs(self, rows: int, outputs: int) -> int:
        return -(-rows // self.rows) * -(-outputs // self.columns)


FLOAT32 = Tiling(16, 64, 32, 4, 2)  # float32 does not run on the tensor cores.
# In order of size. On the cards with only 99 KiB of shared memory, all of these fit.
_PLAIN = (
    Tiling(16, 64, DEPTH, 4, 5),
    Tiling(32, 64, DEPTH, 4, 4),
    Tiling(64, 64, 64, 4, 6),
    Tiling(128, 64, 64, 4, 4),
    Tiling(128, 128, 64, 8, 3),
)
_QUANTISED = (Tiling(16, 64, DEPTH, 4, 4), Tiling(64, 64, DEPTH, 4, 3), Tiling(128, 128, 64, 8, 3))
# These need the shared memory and the registers of a card with warp groups.
_TALLEST = Tiling(256, 128, 64, 8, 4)
_WIDEST = Tiling(128, 256, 64, 8, 4)
# These also keep a tile of the result in shared memory.
_PERSISTENT = (Tiling(256, 128, 64, 8, 3), Tiling(128, 128, 64, 8, 5))
_TALL_COST = 1.8  # the time of the first one's tile on an H100, over that of the second one's


def for_rows(
    gpu: Gpu, block: Block, dtype: torch.dtype, rows: int, segments: int = 1, folds: bool = False
) -> Tiling:
    """Return the tiling for a matrix whose inputs are split into this many segments."""
    if dtype == torch.float32:
        return FLOAT32
    if block.layout.kind != "plain":  # Each tile widens its weights again, so it should be tall.
        return _tall_enough(_QUANTISED, rows)
    if rows <= _PLAIN[0].rows:
        return _PLAIN[0]
    # A program that folds holds two sets of sums, which the tallest tile has no registers for.
    tilings = (*_PLAIN[1:], _TALLEST) if gpu.warp_groups and not folds else _PLAIN[1:]
    wanted = _FULL * gpu.processors / (1 if folds else segments)
    filling = [
        tiling
        for tiling in tilings
        if tiling.rows < 2 * rows and tiling.programs(rows, block.outputs) >= wanted
    ]
    return filling[-1] if filling else tilings[0]


def for_persistent(gpu: Gpu, rows: int, outputs: int) -> Tiling | None:
    """Return the tiling that `persistent.py` ends soonest with, unless the matmul is too small."""
    tall, square = _PERSISTENT
    if rows < tall.rows or square.programs(rows, outputs) < _FULL * gpu.processors:
        return None
    tall_waves, waves = (-(-each.programs(rows, outputs) // gpu.processors) for each in _PERSISTENT)
    return tall if tall_waves * _TALL_COST <= waves else square


def for_splitting(block: Block, dtype: torch.dtype, rows: int) -> Tiling:
    """Return the tiling for a launch that splits its inputs until it fills the card."""
    if dtype == torch.float32:
        return FLOAT32
    return _tall_enough(_PLAIN[::2] if block.layout.kind == "plain" else _QUANTISED, rows)


def for_experts(gpu: Gpu, block: Block, dtype: torch.dtype, height: int) -> list[Tiling]:
    """Return the tilings to try for experts whose tiles have up to `height` picks."""
    usual = for_splitting(block, dtype, height)
    if dtype == torch.float32:
        return [usual]
    if usual.columns == 64:  # A wider tile reads the inputs half as often.
        return [usual, usual._replace(columns=128, depth=64, stages=4)]
    return [usual, _WIDEST] if gpu.warp_groups and block.layout.kind == "plain" else [usual]


def for_fp8(block: Block, rows: int) -> Tiling:
    """Return the tiling for inputs in FP8. With block scales, a program holds two sets of sums."""
    if rows <= 64:
        return Tiling(64, 64, DEPTH, 4, 4)
    return (
        Tiling(128, 64, DEPTH, 4, 3) if block.layout.group_scales else Tiling(128, 128, DEPTH, 8, 3)
    )


def filling_segments(gpu: Gpu, programs: int, inputs: int, per_processor: float = 2) -> int:
    """Return into how many segments to split the inputs, for each SM to have that many programs."""
    wanted = round(gpu.processors * per_processor / programs)
    return max(1, min(_MAX_SEGMENTS, wanted, inputs // _LEAST_SEGMENT))


def fixed_segments(gpu: Gpu, block: Block, inputs: int) -> int:
    """Return the segments of the batch-invariant mode, which depend on the weight and the GPU.

    Segments slow a prefill down. Half of the SMs can draw all of the memory's bandwidth, so only
    weights that must be widened are spread further than that.
    """
    programs = _PLAIN[0].programs(1, block.outputs)
    return filling_segments(gpu, programs, inputs, 0.5 if block.layout.kind == "plain" else 2)


def _tall_enough(tilings: tuple[Tiling, ...], rows: int) -> Tiling:
    return next((tiling for tiling in tilings if tiling.rows >= rows), tilings[-1])
