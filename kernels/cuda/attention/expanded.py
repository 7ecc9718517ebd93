"""Latent attention for long query chunks, over keys and values that are expanded for each head.

With DeepSeek's heads, a query and a key cost 640 operations when expanded and 2,176 when absorbed,
but each key must first be expanded. That is done in rounds of as many keys as a fixed scratch
holds, and a tile's softmax passes from one round to the next. The number of rounds depends on the
sequences' lengths, so a CUDA graph cannot take this path.
"""

# mypy: disable-error-code="no-untyped-def"

import math
from itertools import accumulate
from typing import NamedTuple

import triton
import triton.language as tl

from ...interface import Heads, PagedKV
from ...linear import Stack
from ..gpu import Gpu
from .problem import Problem
from .softmax import (
    LOG2_E,
    absorb,
    cache_scales,
    hide,
    load_heads,
    load_partial,
    padded,
    scores_of,
    store_heads,
    store_partial,
    store_result,
)

_SCRATCH_BYTES = 256 << 20  # for one round's keys and values
_MOST_KEYS = 16_384  # in a round
_GATHERED_KEYS = 16  # by one program
_HEADS_TOGETHER = 16  # Their tiles run side by side, and their keys and values stay in L2.
# Costs, in units of the time that expanding saves on one query, one key and one head.
_KEY_COST = 64  # of expanding a key for one head
_SEQUENCE_COST = 1 << 23  # of a sequence's launches


class Tiling(NamedTuple):
    """The queries and the keys in a tile, and Triton's launch options for it."""

    rows: int
    keys: int
    warps: int
    stages: int


def first_expanded(heads: Heads, pages: PagedKV) -> int | None:
    """Return the first of the trailing sequences that together gain most by expansion."""
    if not pages.host_sizes or pages.window or pages.first or pages.lookahead is not None:
        return None
    gains = [
        heads.queries * (count * (length - count // 2) - _KEY_COST * length) - _SEQUENCE_COST
        for count, length in reversed(pages.host_sizes)
    ]
    gains[-1] += _SEQUENCE_COST  # If all are expanded, the absorbed path launches nothing.
    totals = list(accumulate(gains))
    best = max(totals)
    return len(totals) - 1 - totals.index(best) if best > 0 else None


def expanded_attention(
    gpu: Gpu, problem: Problem, first: int, expansion: tuple[Stack, Stack]
) -> None:
    """Implement `Kernels.expanded_attention`."""
    queries, heads, scale = problem.queries, problem.heads, problem.scale
    cache, pages, out = problem.cache, problem.pages, problem.out
    assert pages.host_sizes is not None
    to_keys, to_values = expansion[0].data, expansion[1].data.mT  # [heads, latent, size]
    key_size, value_size = to_keys.shape[2], to_values.shape[2]
    rope_size = heads.size - heads.latent
    tiling = _tiling(gpu, max(key_size, value_size))
    key_bytes = heads.queries * (key_size + value_size) * queries.itemsize
    round_keys = max(1, min(_MOST_KEYS, _SCRATCH_BYTES // key_bytes) // tiling.keys) * tiling.keys
    # The scratch does not depend on the lengths, so a worker's measured peak covers every step.
    latents = gpu.empty(round_keys, heads.size, dtype=queries.dtype)
    keys = gpu.empty(heads.queries, round_keys, key_size, dtype=queries.dtype)
    values = gpu.empty(heads.queries, round_keys, value_size, dtype=queries.dtype)
    parts = gpu.empty(len(queries) * heads.queries, value_size)
    statistics = gpu.empty(len(queries) * heads.queries, 2)
    scales = cache_scales(cache, heads, pages.block_size)
    together = math.gcd(heads.queries, _HEADS_TOGETHER)
    sizes = {"ROPE": rope_size, "ROPE_PADDED": padded(rope_size), "LATENT": heads.latent}

    starts = list(accumulate((count for count, _ in pages.host_sizes), initial=0))
    for seq, (count, length) in enumerate(pages.host_sizes[first:], first):
        for low in range(0, length if count else 0, round_keys):
            size = min(round_keys, length - low)
            gpu.launch_triton(
                gather_latents,
                (-(-size // _GATHERED_KEYS),),
                *(cache, cache.stride(0), scales, pages.tables, pages.table_starts),
                *(seq, low, size, latents),
                LATENT_PADDED=padded(heads.latent),
                BLOCK=pages.block_size,
                KEYS=_GATHERED_KEYS,
                **sizes,
            )
            for_each_head = latents[:size, rope_size:].expand(heads.queries, -1, -1)
            gpu.batched_matmul(for_each_head, to_keys, keys[:, :size])
            gpu.batched_matmul(for_each_head, to_values, values[:, :size])
            gpu.launch_triton(
                attend_expanded,
                (together, -(-count // tiling.rows), heads.queries // together),
                *(queries, queries.stride(0), latents, keys, values, round_keys, parts, statistics),
                *(out, out.stride(0), starts[seq], count, length, low, size, scale * LOG2_E.value),
                KEY_SIZE=key_size,
                KEY_PADDED=padded(key_size),
                SIZE=value_size,
                PADDED=padded(value_size),
                ROWS=tiling.rows,
                KEYS=tiling.keys,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
                **sizes,
            )


def _tiling(gpu: Gpu, size: int) -> Tiling:
    """Return a tiling that fits the card, for keys and values of up to `size` dimensions."""
    if gpu.warp_groups:
        return Tiling(128, 64, 8, 3) if size <= 128 else Tiling(64, 32, 8, 3)
    return Tiling(64, 32, 4, 3) if size <= 128 else Tiling(32, 16, 8, 3)


@triton.jit(do_not_specialize=["tables", "table_starts", "seq", "low", "size"])
def gather_latents(
    cache,
    cache_stride,
    scales,  # the scales in the first block of an int8 cache, or None
    tables,
    table_starts,
    seq,
    low,
    size,
    latents,  # [keys, ROPE + LATENT]
    ROPE: tl.constexpr,
    ROPE_PADDED: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Copy `size` of a sequence's cached heads, from position `low` on, to consecutive rows."""
    rows = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    real = rows < size
    table = tables + tl.load(table_starts + seq)
    blocks = tl.load(table + (low + rows) // BLOCK, real, 0).to(tl.int64)
    entries = (low + rows) % BLOCK
    offsets = blocks * cache_stride + entries * (ROPE + LATENT)
    rope = load_heads(cache, offsets, real, ROPE, ROPE_PADDED)
    latent = load_heads(cache + ROPE, offsets, real, LATENT, LATENT_PADDED)
    if scales is not None:
        pointers = scales + blocks * (cache_stride // 4) + entries
        rope = rope * tl.load(pointers, real, 0.0)[:, None]
        latent = latent * tl.load(pointers + BLOCK, real, 0.0)[:, None]
    store_heads(latents, rows * (ROPE + LATENT), real, rope, ROPE, ROPE_PADDED)
    store_heads(latents + ROPE, rows * (ROPE + LATENT), real, latent, LATENT, LATENT_PADDED)


@triton.jit(do_not_specialize=["start", "count", "length", "low", "size"])
def attend_expanded(
    queries,
    queries_stride,
    latents,
    keys,  # [heads, round_keys, KEY_SIZE]
    values,  # [heads, round_keys, SIZE]
    round_keys,
    parts,  # [tokens, heads, SIZE]
    statistics,  # [tokens, heads, 2]
    out,
    out_stride,
    start,
    count,
    length,
    low,
    size,
    scale,
    ROPE: tl.constexpr,
    ROPE_PADDED: tl.constexpr,
    LATENT: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Attend one head of a tile of queries to one round's keys, at `size` positions from `low`."""
    head = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    first_row = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS  # Late tiles are the longest.
    # The tile's rows are at the positions from `begin` to `end`, counted from `low`.
    begin = length - count + first_row - low
    end = tl.minimum(begin + ROWS, length - low)
    if end <= 0:
        return
    rows = tl.arange(0, ROWS)
    real = first_row + rows < count
    tokens = (start + first_row + rows).to(tl.int64)
    offsets = tokens * queries_stride + head * (ROPE + LATENT)
    q_rope = load_heads(queries, offsets, real, ROPE, ROPE_PADDED)
    q = load_heads(queries + ROPE, offsets, real, KEY_SIZE, KEY_PADDED)
    indices = tokens * (tl.num_programs(0) * tl.num_programs(2)) + head
    peak, mass, mixed = load_partial(parts, statistics, indices, real & (low > 0), SIZE, PADDED)

    keys += head * round_keys * KEY_SIZE
    values += head * round_keys * SIZE
    for first in range(0, tl.minimum(end, size), KEYS):
        seen = first + tl.arange(0, KEYS)
        stored = seen < size
        k_rope = load_heads(latents, seen * (ROPE + LATENT), stored, ROPE, ROPE_PADDED)
        k = load_heads(keys, seen * KEY_SIZE, stored, KEY_SIZE, KEY_PADDED)
        v = load_heads(values, seen * SIZE, stored, SIZE, PADDED)
        scores = tl.dot(q, tl.trans(k), scores_of(q_rope, k_rope, None))
        scores = hide(scores, first + KEYS > begin + 1, begin + rows, seen, length.to(tl.uint32))
        peak, mass, mixed = absorb(scores, v, None, scale, peak, mass, mixed)
    if end <= size:
        store_result(out, tokens * out_stride + head * SIZE, real, mass, mixed, SIZE, PADDED)
    else:
        store_partial(parts, statistics, indices, real, peak, mass, mixed, SIZE)
