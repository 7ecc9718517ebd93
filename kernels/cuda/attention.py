"""Chooses tiles and splits for attention from shapes alone, so that a graph fits any contents."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import Heads, Pages, Reach
from .attention_kernels import attend_pages, attend_segments, merge_splits
from .gpu import Gpu

_MAX_SPLITS = 32
_NO_WINDOW = 2**30
_KEY_TILE_BYTES = 16_384  # so that the pipeline fits the 99 KiB of the smallest shared memory
_LOG2_E = math.log2(math.e)


class Tiling(NamedTuple):
    rows: int
    warps: int
    stages: int  # of Triton's pipeline; the block table takes every second one
    programs_per_processor: int  # keys are split until there are this many


_NARROW = Tiling(16, 4, 5, 3)  # for decoding and verification, which wait for memory
_MEDIUM = Tiling(64, 4, 3, 2)
_DEEP = Tiling(32, 8, 3, 1)  # for prefill with heads of over 256
_WIDE = Tiling(128, 8, 3, 1)  # for prefill, which waits for the tensor cores


def paged_attention(
    gpu: Gpu,
    queries: Tensor,
    heads: Heads,
    scale: float,
    cache: Tensor,
    pages: Pages,
    out: Tensor,
    sinks: Tensor | None,
) -> None:
    tokens, spans = len(queries), len(pages.lengths)
    if not tokens or not spans:
        return
    rows = tokens * heads.queries // heads.kv
    in_bytes = cache.dtype == torch.int8
    few = rows <= 2 * _NARROW.rows * spans
    tiling = _NARROW if few else _prefill_tiling(queries, heads, in_bytes)
    busy = max(spans, rows // tiling.rows) * heads.kv
    splits = max(1, min(_MAX_SPLITS, gpu.processors * tiling.programs_per_processor // busy))
    places = tokens * heads.queries * splits if splits > 1 else 1
    parts, log_masses = gpu.empty(places, heads.value_size), gpu.empty(places)
    constants = _constants(queries, heads, tiling)
    extra, scales = heads.size - heads.value_size, None
    if in_bytes:
        scales = cache[:, heads.kv * heads.cached * pages.block_size :].view(torch.float32)

    gpu.launch_triton(
        attend_pages,
        (rows // tiling.rows + spans, heads.kv, splits),
        *(queries, queries.stride(0), cache, cache.stride(0), out, out.stride(0)),
        *(parts, log_masses, pages.starts, pages.lengths, pages.table_starts, pages.tables, spans),
        min(pages.window or _NO_WINDOW, _NO_WINDOW),
        scale * _LOG2_E,
        *(sinks, scales),
        BLOCK=pages.block_size,
        EXTRA=extra,
        EXTRA_PADDED=_padded(extra),
        **constants,
    )
    if splits > 1:
        gpu.launch_triton(
            merge_splits,
            (tokens, heads.queries),
            *(parts, log_masses, splits, out, out.stride(0)),
            SIZE=heads.value_size,
            PADDED=constants["PADDED"],
            MAX_SPLITS=_MAX_SPLITS,
        )


def segment_attention(
    gpu: Gpu, qkv: Tensor, heads: Heads, scale: float, starts: Tensor, out: Tensor, reach: Reach
) -> None:
    rows, spans = len(qkv) * heads.queries // heads.kv, len(starts) - 1
    if not rows or not spans:
        return
    # Most segments are short, and no table takes up stages. Three of wide heads would not fit.
    stages = 3 if heads.size <= 128 else 2
    tiling = min(_MEDIUM, _prefill_tiling(qkv, heads))._replace(stages=stages)
    gpu.launch_triton(
        attend_segments,
        (rows // tiling.rows + spans, heads.kv),
        *(qkv, qkv.stride(0), out, out.stride(0), starts, spans, scale * _LOG2_E),
        *(reach.before, reach.after, reach.bias),
        0 if reach.bias is None else reach.bias.shape[1],
        **_constants(qkv, heads, tiling),
    )


def _prefill_tiling(queries: Tensor, heads: Heads, in_bytes: bool = False) -> Tiling:
    """The most rows whose sums stay in registers. Float32 does not run on the tensor cores."""
    if queries.itemsize == 4:
        return _NARROW
    if in_bytes and heads.size > 64:  # they are widened in registers too
        return _WIDE._replace(rows=64) if heads.size <= 128 else _DEEP
    return _WIDE if heads.size <= 128 else _MEDIUM if heads.size <= 256 else _DEEP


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
