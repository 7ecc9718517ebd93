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
    # The stages of Triton's pipeline. With 2, a program waits for each of its loads, but it needs
    # less shared memory, and other programs on its SM can run meanwhile.
    stages: int
    programs_per_processor: int  # keys are split until each SM has this many programs
    # Whether a merge loads many pieces at once. Its registers leave room for fewer programs.
    deep_merge: bool = False

    @property
    def name(self) -> str:
        merge = ", deep merge" if self.deep_merge else ""
        return f"{self.rows} rows by {self.keys} keys, {self.stages} stages{merge}"


class Tilings(NamedTuple):
    """Lists the tilings for one kind of layer on one kind of card, with the default first.

    The order was measured on Hopper cards.
    """

    heads: Heads
    itemsize: int  # of the queries
    int8_cache: bool
    warp_groups: bool
    is_hopper: bool

    def narrow(self, few_sequences: bool) -> list[Tiling]:
        """Return the tilings for decoding and verification, which wait for memory."""
        usual = self._tiling(NARROW_ROWS, 4, 3)
        if self.itemsize == 4:
            return [usual]
        if usual.keys < 32:  # Heads of over 256 need the larger shared memory for more keys.
            larger = [usual._replace(keys=64, stages=2), usual._replace(keys=32)]
            return larger if self.warp_groups and not self.int8_cache else [usual]
        shallow = usual._replace(stages=2)
        deep = usual._replace(programs_per_processor=2, deep_merge=few_sequences)
        return [deep, shallow] if few_sequences else [shallow, deep]

    def wide(self) -> list[Tiling]:
        """Return the tilings for prefill, the tallest that the registers allow first."""
        size = self.heads.size
        if self.int8_cache and size > 64:  # int8 keys and values are widened in registers too
            return [self._tiling(64 if size <= 128 else 32, 8, 1)]
        tall, medium = self._tiling(128, 8, 1), self._tiling(64, 4, 2)
        if size > (256 if self.warp_groups else 128):
            return [self._tiling(32, 8, 1)]
        if not self.warp_groups or self.int8_cache:
            return [tall, medium]
        if not self.is_hopper:  # Later cards would spill registers in larger tiles.
            return [tall, medium] if size <= 128 else [medium]
        if size > 128:
            return [tall._replace(keys=64, stages=2), medium]
        # 256 rows spill six registers, and still take a tenth less time than 128.
        return [self._tiling(256, 8, 1) if size > 64 else self._tiling(128, 4, 2), medium]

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
