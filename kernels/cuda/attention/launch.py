"""Launches the attention kernels.

Tiles and grids are chosen from shapes alone, so that one CUDA graph fits any sequence lengths. A
*row* is one (token, query head) pair of a KV head.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface import AttentionWindow, Heads, PagedKV
from ..gpu import Gpu
from .kernels import MERGED_ROWS, attend_pages, attend_segments, merge_pieces
from .plan import FIELDS, PLAN_ROWS, plan_pieces

_UNLIMITED = 2**30
_KEY_TILE_BYTES = 16_384  # so that the pipeline fits the 99 KiB of the smallest shared memory
_LOG2_E = math.log2(math.e)


class Tiling(NamedTuple):
    """The number of rows in a tile, and Triton's launch options for it."""

    rows: int
    warps: int
    programs_per_processor: int  # keys are split until each SM has this many programs
    # The stages of Triton's pipeline. Loading the block table takes every second one, so with fewer
    # than 5 the loop waits for all of its loads before each matmul.
    stages: int = 5


_NARROW = Tiling(16, 4, 3)  # for decoding and verification, which wait for memory
_MEDIUM = Tiling(64, 4, 2)
_DEEP = Tiling(32, 8, 1)  # for prefill with heads of over 256
_WIDE = Tiling(128, 8, 1)  # for prefill, which waits for the tensor cores
_SHORT_ROWS = 2 * _NARROW.rows  # a chunk with at most this many rows takes narrow tiles
_INVARIANT_PROGRAMS = 8  # for each SM; in that mode a tile is split fully or not at all


class Launch(NamedTuple):
    """One launch of attention. It takes the query chunks of `fewest_rows` to `most_rows` rows."""

    tiling: Tiling
    fewest_rows: int = 1
    most_rows: int = _UNLIMITED

    def most_tiles(self, rows: int, num_seqs: int) -> int:
        """Return the most tiles that this launch can need for a step of that shape."""
        height = self.tiling.rows
        num_seqs = min(num_seqs, rows // self.fewest_rows)
        return min(
            (rows + num_seqs * (height - 1)) // height, num_seqs * -(-self.most_rows // height)
        )


def paged_attention(
    gpu: Gpu,
    queries: Tensor,
    heads: Heads,
    scale: float,
    cache: Tensor,
    pages: PagedKV,
    out: Tensor,
    sinks: Tensor | None,
    soft_cap: float | None,
    invariant: bool,
) -> None:
    """Implement `Kernels.paged_attention`: plan the work, attend, and merge split tiles."""
    rows = len(queries) * heads.queries // heads.kv
    num_seqs = len(pages.lengths)
    if not rows or not num_seqs:
        return
    extra = heads.size - heads.value_size  # a latent key's dimensions before its value
    int8_cache = cache.dtype == torch.int8
    scales = None
    if int8_cache:
        scales = cache[:, heads.kv * heads.cached * pages.block_size :].view(torch.float32)
    window = min(pages.window or _UNLIMITED, _UNLIMITED)
    for launch in _launches(gpu, queries, heads, num_seqs, int8_cache, invariant):
        tiling = launch.tiling
        constants = _constants(queries, heads, tiling)
        # The programs that are set aside for the pieces of split tiles.
        spare = max(2, gpu.processors * tiling.programs_per_processor // heads.kv)
        programs = spare + launch.most_tiles(rows, num_seqs)
        partial_rows = spare * heads.kv * tiling.rows
        plan = gpu.empty(programs, FIELDS.value, dtype=torch.int32)
        gpu.launch_triton(
            plan_pieces,
            (-(-programs // PLAN_ROWS.value),),
            *(pages.starts, pages.lengths, pages.table_starts, num_seqs, window),
            *(launch.fewest_rows, launch.most_rows, constants["GROUP"], tiling.rows),
            *(constants["KEYS"], spare, programs, plan),
            INVARIANT=invariant,
        )
        parts = gpu.empty(partial_rows, heads.value_size)
        statistics = gpu.empty(partial_rows, 2)
        shared = (plan, parts, statistics, out, out.stride(0))
        gpu.launch_triton(
            attend_pages,
            (programs, heads.kv),
            *(*shared, queries, queries.stride(0), cache, cache.stride(0)),
            *(pages.tables, window, scale * _LOG2_E, sinks, scales, pages.lookahead),
            soft_cap / scale if soft_cap else None,
            INVARIANT=invariant,
            BLOCK=pages.block_size,
            EXTRA=extra,
            EXTRA_PADDED=_padded(extra),
            **constants,
        )
        gpu.launch_triton(
            merge_pieces,
            (spare - 1, heads.kv, -(-min(rows, tiling.rows) // MERGED_ROWS.value)),
            *shared,
            **{name: constants[name] for name in ("GROUP", "SIZE", "PADDED", "ROWS", "num_warps")},
        )


def _launches(
    gpu: Gpu, queries: Tensor, heads: Heads, num_seqs: int, int8_cache: bool, invariant: bool
) -> list[Launch]:
    """Choose the launches. If a step may mix short and long chunks, each kind gets its own."""
    if invariant:  # one kernel for all, since a tile's shape decides the order of a row's sums
        return [Launch(_invariant_tiling(gpu, queries, heads, int8_cache))]
    wide = _prefill_tiling(gpu, queries, heads, int8_cache)
    group = heads.queries // heads.kv
    longest = (len(queries) - num_seqs + 1) * group  # or a little more, with padding sequences
    if wide == _NARROW or longest <= _MEDIUM.rows:
        return [Launch(_NARROW)]
    if num_seqs == 1 or group > _SHORT_ROWS:
        return [Launch(wide)]
    return [Launch(wide, fewest_rows=_SHORT_ROWS + 1), Launch(_NARROW, most_rows=_SHORT_ROWS)]


def segment_attention(
    gpu: Gpu,
    qkv: Tensor,
    heads: Heads,
    scale: float,
    starts: Tensor,
    out: Tensor,
    window: AttentionWindow,
) -> None:
    """Implement `Kernels.segment_attention` in one launch."""
    rows = len(qkv) * heads.queries // heads.kv
    num_seqs = len(starts) - 1
    if not rows or not num_seqs:
        return
    if qkv.itemsize == 4:
        tiling = _NARROW
    elif heads.size <= 256:
        tiling = _MEDIUM
    else:
        tiling = _DEEP
    # Most segments are short and there is no block table to load, so few stages suffice. With wide
    # heads, three would not fit shared memory.
    tiling = tiling._replace(stages=3 if heads.size <= 128 else 2)
    gpu.launch_triton(
        attend_segments,
        (rows // tiling.rows + num_seqs, heads.kv),
        *(qkv, qkv.stride(0), out, out.stride(0), starts, num_seqs, scale * _LOG2_E),
        *(window.before, window.after, window.bias),
        0 if window.bias is None else window.bias.shape[1],
        **_constants(qkv, heads, tiling),
    )


def _prefill_tiling(gpu: Gpu, queries: Tensor, heads: Heads, int8_cache: bool) -> Tiling:
    """Return the tallest tiling whose sums stay in registers."""
    if queries.itemsize == 4:  # float32 does not run on the tensor cores
        return _NARROW
    if int8_cache and heads.size > 64:  # int8 keys and values are widened in registers too
        return _WIDE._replace(rows=64) if heads.size <= 128 else _DEEP
    if heads.size <= 128:
        return _WIDE
    return _MEDIUM if heads.size <= 256 and gpu.warp_groups else _DEEP


def _invariant_tiling(gpu: Gpu, queries: Tensor, heads: Heads, int8_cache: bool) -> Tiling:
    """Return the batch-invariant mode's tiling, which both prefill and decoding use.

    It has half as many rows as a prefill tile, since a split's sums are held beside the total.
    """
    tiling = _prefill_tiling(gpu, queries, heads, int8_cache)
    if tiling == _WIDE:
        tiling = _MEDIUM if gpu.warp_groups or heads.size <= 64 else _MEDIUM._replace(rows=32)
    elif tiling != _NARROW:
        tiling = _DEEP if heads.size <= 256 else _DEEP._replace(rows=16)
    return tiling._replace(programs_per_processor=_INVARIANT_PROGRAMS)


def _constants(queries: Tensor, heads: Heads, tiling: Tiling) -> dict[str, int]:
    """Return the compile-time arguments and launch options that the attention kernels share."""
    padded = _padded(heads.value_size)
    keys = _KEY_TILE_BYTES // (padded * queries.itemsize)
    return {
        "KV_HEADS": heads.kv,
        "GROUP": heads.queries // heads.kv,
        "SIZE": heads.value_size,
        "PADDED": padded,
        "ROWS": tiling.rows,
        "KEYS": max(16, min(64, keys)),
        "num_warps": tiling.warps if padded <= 256 else _DEEP.warps,
        "num_stages": tiling.stages if keys >= 16 else 1,
    }


def _padded(size: int) -> int:
    """Round a head size up to a power of two, and to at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (size - 1).bit_length())
