"""Chooses tiles and grids for attention from shapes alone, so that a graph fits any contents."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import AttentionWindow, Heads, PagedKV
from .attention_kernels import MERGED_ROWS, attend_pages, attend_segments, merge_pieces
from .attention_pieces import FIELDS, PLANNED, plan_pieces
from .gpu import Gpu

_UNLIMITED = 2**30
_KEY_TILE_BYTES = 16_384  # so that the pipeline fits the 99 KiB of the smallest shared memory
_LOG2_E = math.log2(math.e)


class Tiling(NamedTuple):
    rows: int
    warps: int
    programs_per_processor: int  # keys are cut until there are this many
    # Of Triton's pipeline. The block table takes every second one, so with fewer than 5 the loop
    # waits for all of its loads before each product.
    stages: int = 5


_NARROW = Tiling(16, 4, 3)  # for decoding and verification, which wait for memory
_MEDIUM = Tiling(64, 4, 2)
_DEEP = Tiling(32, 8, 1)  # for prefill with heads of over 256
_WIDE = Tiling(128, 8, 1)  # for prefill, which waits for the tensor cores
_SHORT_ROWS = 2 * _NARROW.rows  # of a span that takes narrow tiles in any step
_INVARIANT_PROGRAMS = 8  # for each processor: there a tile is cut into all of its lanes, or not


class Launch(NamedTuple):
    """For the spans of `fewest_rows` to `most_rows`."""

    tiling: Tiling
    fewest_rows: int = 1
    most_rows: int = _UNLIMITED

    def most_tiles(self, rows: int, spans: int) -> int:
        height, spans = self.tiling.rows, min(spans, rows // self.fewest_rows)
        return min((rows + spans * (height - 1)) // height, spans * -(-self.most_rows // height))


def paged_attention(
    gpu: Gpu,
    queries: Tensor,
    heads: Heads,
    scale: float,
    cache: Tensor,
    pages: PagedKV,
    out: Tensor,
    sinks: Tensor | None,
    invariant: bool,
) -> None:
    rows, spans = len(queries) * heads.queries // heads.kv, len(pages.lengths)
    if not rows or not spans:
        return
    extra, scales = heads.size - heads.value_size, None
    if in_bytes := cache.dtype == torch.int8:
        scales = cache[:, heads.kv * heads.cached * pages.block_size :].view(torch.float32)
    window = min(pages.window or _UNLIMITED, _UNLIMITED)
    for launch in _launches(gpu, queries, heads, spans, in_bytes, invariant):
        tiling, constants = launch.tiling, _constants(queries, heads, launch.tiling)
        spare = max(2, gpu.processors * tiling.programs_per_processor // heads.kv)
        programs, places = spare + launch.most_tiles(rows, spans), spare * heads.kv * tiling.rows
        plan = gpu.empty(programs, FIELDS.value, dtype=torch.int32)
        gpu.launch_triton(
            plan_pieces,
            (-(-programs // PLANNED.value),),
            *(pages.starts, pages.lengths, pages.table_starts, spans, window),
            *(launch.fewest_rows, launch.most_rows, constants["GROUP"], tiling.rows),
            *(constants["KEYS"], spare, programs, plan),
            INVARIANT=invariant,
        )
        parts, statistics = gpu.empty(places, heads.value_size), gpu.empty(places, 2)
        shared = (plan, parts, statistics, out, out.stride(0))
        gpu.launch_triton(
            attend_pages,
            (programs, heads.kv),
            *(*shared, queries, queries.stride(0), cache, cache.stride(0)),
            *(pages.tables, window, scale * _LOG2_E, sinks, scales),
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
    gpu: Gpu, queries: Tensor, heads: Heads, spans: int, in_bytes: bool, invariant: bool
) -> list[Launch]:
    """A step that may hold both short and long spans gives each kind its own tiles."""
    if invariant:  # one kernel for all, since a tile's shape decides how a row's sums are shared
        return [Launch(_invariant_tiling(gpu, queries, heads, in_bytes))]
    wide, group = _prefill_tiling(gpu, queries, heads, in_bytes), heads.queries // heads.kv
    longest = (len(queries) - spans + 1) * group  # or a little more, where spans are padding
    if wide == _NARROW or longest <= _MEDIUM.rows:
        return [Launch(_NARROW)]
    if spans == 1 or group > _SHORT_ROWS:
        return [Launch(wide)]
    return [Launch(wide, fewest_rows=_SHORT_ROWS + 1), Launch(_NARROW, most_rows=_SHORT_ROWS)]


def segment_attention(
    gpu: Gpu,
    qkv: Tensor,
    heads: Heads,
    scale: float,
    starts: Tensor,
    out: Tensor,
    reach: AttentionWindow,
) -> None:
    rows, spans = len(qkv) * heads.queries // heads.kv, len(starts) - 1
    if not rows or not spans:
        return
    # Most segments are short, and no table takes up stages. Three of wide heads would not fit.
    tiling = _NARROW if qkv.itemsize == 4 else _MEDIUM if heads.size <= 256 else _DEEP
    tiling = tiling._replace(stages=3 if heads.size <= 128 else 2)
    gpu.launch_triton(
        attend_segments,
        (rows // tiling.rows + spans, heads.kv),
        *(qkv, qkv.stride(0), out, out.stride(0), starts, spans, scale * _LOG2_E),
        *(reach.before, reach.after, reach.bias),
        0 if reach.bias is None else reach.bias.shape[1],
        **_constants(qkv, heads, tiling),
    )


def _prefill_tiling(gpu: Gpu, queries: Tensor, heads: Heads, in_bytes: bool) -> Tiling:
    """The most rows whose sums stay in registers. Float32 does not run on the tensor cores."""
    if queries.itemsize == 4:
        return _NARROW
    if in_bytes and heads.size > 64:  # they are widened in registers too
        return _WIDE._replace(rows=64) if heads.size <= 128 else _DEEP
    return (
        _WIDE if heads.size <= 128 else _MEDIUM if heads.size <= 256 and gpu.warp_groups else _DEEP
    )


def _invariant_tiling(gpu: Gpu, queries: Tensor, heads: Heads, in_bytes: bool) -> Tiling:
    """Half as many, since a lane's sums lie beside the total. Decoding takes the same tiles."""
    tiling = _prefill_tiling(gpu, queries, heads, in_bytes)
    if tiling == _WIDE:
        tiling = _MEDIUM if gpu.warp_groups or heads.size <= 64 else _MEDIUM._replace(rows=32)
    elif tiling != _NARROW:
        tiling = _DEEP if heads.size <= 256 else _DEEP._replace(rows=16)
    return tiling._replace(programs_per_processor=_INVARIANT_PROGRAMS)


def _constants(queries: Tensor, heads: Heads, tiling: Tiling) -> dict[str, int]:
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
    return max(16, 1 << (size - 1).bit_length())
