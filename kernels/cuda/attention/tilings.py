"""The shapes of attention's tiles. Where several are listed, the tuner chooses among them.

A *row* is one (token, query head) pair of a KV head.
"""

from typing import NamedTuple

from ...interface import Heads
from .softmax import padded

NARROW_ROWS = 16
_KEY_TILE_BYTES = 16_384  # so that the pipeline fits the 99 KiB of the smallest shared memory
_INVARIANT_PROGRAMS = 8  # for each SM; in that mode a tile is split fully or not at all


class Tiling(NamedTuple):
    """The rows and the keys in a tile, and Triton's launch options for it."""

    rows: int
    keys: int
    warps: int
    stages: int  # of Triton's pipeline; with fewer than 3, the loop waits for each of its loads
    programs_per_processor: int  # keys are split until each SM has this many programs

    @property
    def name(self) -> str:
        return f"{self.rows} rows by {self.keys} keys, {self.programs_per_processor} for each SM"


class Tilings(NamedTuple):
    """Lists the tilings for one kind of layer on one kind of card, with the default first."""

    heads: Heads
    itemsize: int  # of the queries
    int8_cache: bool
    warp_groups: bool

    def narrow(self) -> list[Tiling]:
        """Return the tilings for decoding and verification, which wait for memory."""
        usual = self._tiling(NARROW_ROWS, 4, 3)
        if self.itemsize == 4 or usual.keys < 32:
            return [usual]
        return [
            usual,
            usual._replace(programs_per_processor=1),
            usual._replace(keys=usual.keys // 2, stages=4, programs_per_processor=4),
        ]

    def wide(self) -> list[Tiling]:
        """Return the tilings for prefill, which are as tall as the registers allow."""
        size = self.heads.size
        if self.itemsize == 4:  # float32 does not run on the tensor cores
            return self.narrow()
        if self.int8_cache and size > 64:  # int8 keys and values are widened in registers too
            return [self._tiling(64 if size <= 128 else 32, 8, 1)]
        tall, medium = self._tiling(128, 8, 1), self._tiling(64, 4, 2)
        if size > 128:
            return [medium if size <= 256 and self.warp_groups else self._tiling(32, 8, 1)]
        if self.warp_groups and not self.int8_cache:
            return [tall, tall._replace(keys=2 * tall.keys), medium]
        return [tall, medium]

    def invariant(self) -> Tiling:
        """Return the batch-invariant mode's tiling, which both prefill and decoding use.

        It has half as many rows as a prefill tile, since a split's sums are held beside the total.
        """
        size = self.heads.size
        if self.itemsize == 4:
            rows, warps = NARROW_ROWS, 4
        elif size <= 64 or (size <= 128 and not self.int8_cache):
            rows, warps = (64 if self.warp_groups or size <= 64 else 32), 4
        else:
            rows, warps = (32 if size <= 256 else NARROW_ROWS), 8
        return self._tiling(rows, warps, _INVARIANT_PROGRAMS)

    def segments(self) -> Tiling:
        """Return the tiling of an encoder's attention."""
        size = self.heads.size
        rows = NARROW_ROWS if self.itemsize == 4 else 64 if size <= 256 else 32
        tiling = self._tiling(rows, 4, 1)
        # With wide heads, three stages would not fit shared memory.
        return tiling._replace(stages=min(tiling.stages, 3 if size <= 128 else 2))

    def _tiling(self, rows: int, warps: int, programs_per_processor: int) -> Tiling:
        size = padded(self.heads.value_size)
        keys = _KEY_TILE_BYTES // (size * self.itemsize)
        return Tiling(
            rows=rows,
            keys=max(16, min(64, keys)),
            warps=warps if size <= 256 else 8,
            stages=3 if keys >= 16 else 1,
            programs_per_processor=programs_per_processor,
        )
