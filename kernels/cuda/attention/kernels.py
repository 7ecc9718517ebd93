"""Flash attention in Triton: over the paged cache, and over an encoder's segments.

A program handles a tile of rows for one KV head. A sequence's rows are the pairs of a new token and
a query head of that KV head. So the heads of a group share each load of K and V, and even one
decoding token fills several rows of a tensor-core matmul.

The online softmax keeps three values for each row: `peak` is the highest score so far, `mass` the
sum of exp2(score - peak), and `mixed` the sum of the values under those weights.

Triton compiles anew for each alignment of a pointer and for integers that are 1 or multiples of 16.
Whatever changes from step to step is therefore listed in `do_not_specialize`.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .plan import (
    FIELDS,
    FIXED_RUN_KEYS,
    FIXED_SPLITS,
    SEQS_PER_LOAD,
    read_plan,
    step_of,
    turns_before,
    used_splits,
)

MERGED_ROWS = tl.constexpr(16)
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOW = tl.constexpr(-1e30)  # below any score, yet finite, so that -inf minus -inf never occurs


@triton.jit
def _locate(starts, num_seqs, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Return this tile's sequence, its first token and token count, and the tile's first row.

    Sequence s begins at tile starts[s] * GROUP // ROWS + s. That wastes at most one tile for each,
    and lets the grid depend on nothing but the numbers of tokens and sequences.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # late tiles are the longest: start with them
    seq = -1
    for base in range(0, num_seqs, SEQS_PER_LOAD):
        others = base + tl.arange(0, SEQS_PER_LOAD)
        firsts = tl.load(starts + others, others < num_seqs, 0) * GROUP // ROWS + others
        seq += tl.sum(((firsts <= tile) & (others < num_seqs)).to(tl.int32), 0)
    start = tl.load(starts + seq)
    count = tl.load(starts + seq + 1) - start
    return seq, start, count, (tile - start * GROUP // ROWS - seq) * ROWS


@triton.jit
def _rows(start, count, first_row, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Return each tile row's token and query head, and whether it lies in the query chunk."""
    rows = first_row + tl.arange(0, ROWS)
    heads = tl.program_id(1) * GROUP + rows % GROUP
    return (start + rows // GROUP).to(tl.int64), heads, rows < count * GROUP


@triton.jit
def _mask(real, SIZE: tl.constexpr, PADDED: tl.constexpr):
    mask = real[:, None]
    if SIZE != PADDED:
        mask = mask & (tl.arange(0, PADDED) < SIZE)[None, :]
    return mask


@triton.jit
def _load_heads(base, offsets, real, SIZE: tl.constexpr, PADDED: tl.constexpr):
    pointers = base + offsets[:, None] + tl.arange(0, PADDED)[None, :]
    return tl.load(pointers, _mask(real, SIZE, PADDED), 0.0)


@triton.jit
def _store_heads(base, offsets, real, heads, SIZE: tl.constexpr, PADDED: tl.constexpr):
    pointers = base + offsets[:, None] + tl.arange(0, PADDED)[None, :]
    tl.store(pointers, heads.to(base.dtype.element_ty), _mask(real, SIZE, PADDED))


@triton.jit
def _scores(q, k, scales):
    # "ieee" affects only float32.
    scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
    if scales is not None:
        scores *= scales[None, :]
    return scores


@triton.jit
def _absorb(scores, v, v_scales, visible, scale, peak, mass, mixed):
    """Add one tile of keys to the online softmax, which works in base 2."""
    scores = tl.where(visible, scores * scale, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mass = mass * decay + tl.sum(weights, 1)
    if v_scales is not None:
        weights *= v_scales[None, :]
    mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
    return new_peak, mass, mixed


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, PADDED: tl.constexpr):
    """Return the peak, mass and weighted sum of a softmax that has seen no key."""
    peak, mass = tl.full([ROWS], _LOW, tl.float32), tl.zeros([ROWS], tl.float32)
    return peak, mass, tl.zeros([ROWS, PADDED], tl.float32)


@triton.jit
def _join(peak, mass, mixed, split_peak, split_mass, split_mixed):
    """Merge a split's softmax into that of the earlier splits. An empty split changes no bit.

    Each product is written as an fma or feeds one, which leaves the compiler nothing to fuse.
    """
    new_peak = tl.maximum(peak, split_peak)
    decay, split_decay = tl.exp2(peak - new_peak), tl.exp2(split_peak - new_peak)
    mass = tl.fma(mass, decay, split_mass * split_decay)
    decays = tl.broadcast_to(decay[:, None], mixed.shape)
    return new_peak, mass, tl.fma(mixed, decays, split_mixed * split_decay[:, None])


@triton.jit
def _store_result(out, offsets, real, mass, mixed, SIZE: tl.constexpr, PADDED: tl.constexpr):
    mixed = mixed * (1 / tl.where(mass > 0, mass, 1.0))[:, None]
    _store_heads(out, offsets, real, mixed, SIZE, PADDED)


@triton.jit
def _partial_rows(program, rows, ROWS: tl.constexpr):
    """Return the indices in `parts` and `statistics` of a program's rows for this KV head."""
    return (program * tl.num_programs(1) + tl.program_id(1)) * ROWS + rows


@triton.jit(do_not_specialize=["tables", "window"])
def attend_pages(
    plan,
    parts,  # [spare, KV heads, ROWS, SIZE]
    statistics,  # [spare, KV heads, ROWS, 2]: a peak and a mass
    out,
    out_stride,
    queries,
    queries_stride,
    cache,
    cache_stride,
    tables,
    window,
    scale,
    sinks,  # [heads], or None
    scales,  # the scales in the first block of an int8 cache, or None
    lookahead,  # [tokens], or None
    soft_cap,  # on the scores before they are scaled, or None
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    INVARIANT: tl.constexpr,
    BLOCK: tl.constexpr,
    EXTRA: tl.constexpr,  # if not 0, a key is this many dimensions and then its value
    EXTRA_PADDED: tl.constexpr,
):
    """Attend one tile, or one piece of it, to the paged cache. A piece goes to `parts`."""
    plan += tl.program_id(0) * FIELDS
    pieces = tl.load(plan)
    if pieces == 0:
        return
    piece, first_row, start, count, length, table_start = read_plan(plan, False)
    tokens, heads, real = _rows(start, count, first_row, GROUP, ROWS)
    query_offsets = tokens * queries_stride + heads * (EXTRA + SIZE)
    q = _load_heads(queries + EXTRA, query_offsets, real, SIZE, PADDED)
    q_extra = q
    if EXTRA:
        q_extra = _load_heads(queries, query_offsets, real, EXTRA, EXTRA_PADDED)

    # The tile sees positions low to high. Outside them, tables hold -1 and the cache anything.
    before = length - count
    low = tl.maximum(before + first_row // GROUP + 1 - window, 0)
    high = before + tl.minimum((first_row + ROWS - 1) // GROUP + 1, count)
    positions = before + (tokens - start).to(tl.int32)
    if lookahead is not None:  # each row's window ends later, and begins where it did
        ahead = tl.load(lookahead + tokens, real, 0)
        positions += ahead
        high = tl.max(tl.where(real, positions, 0), 0) + 1
        window = (window + ahead)[:, None]
    tile = (q, q_extra, heads, positions, low, high, window, scale)
    store = (cache, cache_stride, tables + table_start)
    if INVARIANT:
        peak, mass, mixed = _empty_softmax(ROWS, PADDED)
        for split in range(piece, tl.where(pieces > 1, piece + 1, used_splits(high))):
            split_peak, split_mass, split_mixed = _attend_split(
                tile, store, sinks, scales, soft_cap, split, FIXED_SPLITS, FIXED_RUN_KEYS // KEYS,
                KV_HEADS, SIZE, KEYS, BLOCK, EXTRA,
            )  # fmt: skip
            peak, mass, mixed = _join(peak, mass, mixed, split_peak, split_mass, split_mixed)
    else:
        peak, mass, mixed = _attend_split(
            tile, store, sinks, scales, soft_cap, piece, pieces, 1,
            KV_HEADS, SIZE, KEYS, BLOCK, EXTRA,
        )  # fmt: skip

    # The rows are computed again, from volatile loads, so that they hold no registers in the loop.
    _, first_row, start, count, _, _ = read_plan(plan, True)
    tokens, heads, real = _rows(start, count, first_row, GROUP, ROWS)
    if tl.load(plan, volatile=True) == 1:
        _store_result(out, tokens * out_stride + heads * SIZE, real, mass, mixed, SIZE, PADDED)
    else:
        indices = _partial_rows(tl.program_id(0), tl.arange(0, ROWS), ROWS)
        tl.store(statistics + 2 * indices, peak, real)
        tl.store(statistics + 2 * indices + 1, mass, real)
        _store_heads(parts, indices * SIZE, real, mixed, SIZE, PADDED)


@triton.jit
def _attend_split(
    tile,
    store,
    sinks,
    scales,
    soft_cap,
    split,
    num_splits,
    RUN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    EXTRA: tl.constexpr,
):
    """Return a tile's online softmax over the keys of one split.

    A step covers the same positions for every tile, and a step that a row cannot see adds zeros. So
    a row's bits do not depend on its tile.
    """
    q, q_extra, heads, positions, low, high, window, scale = tile
    cache, cache_stride, table = store
    PADDED: tl.constexpr = q.shape[1]
    peak, mass, mixed = _empty_softmax(q.shape[0], PADDED)
    if sinks is not None:  # the sink is counted once, by the first split
        peak = tl.where(split == 0, tl.load(sinks + heads) * _LOG2_E, peak)
        mass = tl.where(split == 0, 1.0, mass)
    end = turns_before(tl.cdiv(high, KEYS), split, num_splits, RUN)
    for turn in range(turns_before(low // KEYS, split, num_splits, RUN), end):
        seen = step_of(turn, split, num_splits, RUN) * KEYS + tl.arange(0, KEYS)
        stored = (seen >= low) & (seen < high)
        blocks = tl.load(table + seen // BLOCK, stored, 0).to(tl.int64)
        entries = tl.program_id(1) * BLOCK + seen % BLOCK
        offsets = blocks * cache_stride + entries * (EXTRA + SIZE)
        k_scales, v_scales = None, None
        if scales is not None:
            pointers = scales + blocks * (cache_stride // 4) + entries
            k_scales = tl.load(pointers, stored, 0.0)
            v_scales = tl.load(pointers + KV_HEADS * BLOCK, stored, 0.0)
        if EXTRA:
            k = _load_heads(cache, offsets, stored, EXTRA, q_extra.shape[1])
            v = _load_heads(cache + EXTRA, offsets, stored, SIZE, PADDED).to(q.dtype)
            scores = _scores(q_extra, k, k_scales) + _scores(q, v, v_scales)
            if scales is not None:  # Triton loads no tile ahead that it widens for two matmuls
                again = cache + EXTRA + offsets[:, None] + tl.arange(0, PADDED)[None, :]
                v = tl.load(again, _mask(stored, SIZE, PADDED), 0, eviction_policy="evict_first")
        else:
            k = _load_heads(cache, offsets, stored, SIZE, PADDED)
            v = _load_heads(cache + KV_HEADS * BLOCK * SIZE, offsets, stored, SIZE, PADDED)
            scores = _scores(q, k, k_scales)
        if soft_cap is not None:  # tanh(x) = 1 - 2 / (exp(2x) + 1)
            grown = tl.exp2(tl.minimum(scores * (2 * _LOG2_E / soft_cap), 64.0))
            scores = soft_cap * (1 - 2 / (grown + 1))
        v = v.to(q.dtype)
        if v_scales is not None and q.dtype == tl.float16:  # a weight times a scale would vanish
            v, v_scales = v * (1 / 128), v_scales * 128
        # As unsigned, a negative distance is huge: one comparison covers causality and the window.
        visible = (positions[:, None] - seen[None, :]).to(tl.uint32) < window.to(tl.uint32)
        peak, mass, mixed = _absorb(scores, v, v_scales, visible, scale, peak, mass, mixed)
    return peak, mass, mixed


@triton.jit
def merge_pieces(
    plan,
    parts,
    statistics,
    out,
    out_stride,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Merge a tile's pieces in order. The first piece's programs each take a band of rows."""
    plan += tl.program_id(0) * FIELDS
    pieces = tl.load(plan)
    if pieces == 0:
        return
    piece, first_row, start, count, _, _ = read_plan(plan, False)
    band = tl.program_id(2) * MERGED_ROWS
    if (piece > 0) | (first_row + band >= count * GROUP):
        return
    tokens, heads, real = _rows(start, count, first_row + band, GROUP, MERGED_ROWS)
    peak, mass, mixed = _empty_softmax(MERGED_ROWS, PADDED)
    for later in tl.range(pieces, num_stages=3):
        indices = _partial_rows(tl.program_id(0) + later, band + tl.arange(0, MERGED_ROWS), ROWS)
        split_peak = tl.load(statistics + 2 * indices, real, 0.0)
        split_mass = tl.load(statistics + 2 * indices + 1, real, 0.0)
        split_mixed = _load_heads(parts, indices * SIZE, real, SIZE, PADDED)
        peak, mass, mixed = _join(peak, mass, mixed, split_peak, split_mass, split_mixed)
    _store_result(out, tokens * out_stride + heads * SIZE, real, mass, mixed, SIZE, PADDED)


@triton.jit(do_not_specialize=["starts", "num_seqs", "before", "after"])
def attend_segments(
    qkv,
    qkv_stride,
    out,
    out_stride,
    starts,
    num_seqs,
    scale,
    before,
    after,
    bias,  # [heads, distances], or None
    distances,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Attend one tile of an encoder's segment to the keys of that segment."""
    _, start, count, first_row = _locate(starts, num_seqs, GROUP, ROWS)
    if first_row >= count * GROUP:
        return
    kv_head = tl.program_id(1)
    tokens, heads, real = _rows(start, count, first_row, GROUP, ROWS)
    q = _load_heads(qkv, tokens * qkv_stride + heads * SIZE, real, SIZE, PADDED)

    peak, mass, mixed = _empty_softmax(ROWS, PADDED)
    indices = (tokens - start).to(tl.int32)
    low = tl.maximum(first_row // GROUP - before, 0)
    high = tl.minimum((first_row + ROWS - 1) // GROUP + 1 + after, count)
    for first in range(low // KEYS * KEYS, high, KEYS):
        seen = first + tl.arange(0, KEYS)
        inside = seen < count
        offsets = (start + seen).to(tl.int64) * qkv_stride + (KV_HEADS * GROUP + kv_head) * SIZE
        k = _load_heads(qkv, offsets, inside, SIZE, PADDED)
        v = _load_heads(qkv + KV_HEADS * SIZE, offsets, inside, SIZE, PADDED)
        ahead = seen[None, :] - indices[:, None]
        visible = inside[None, :] & (ahead >= -before) & (ahead <= after)
        scores = _scores(q, k, None)
        if bias is not None:
            pointers = bias + heads[:, None] * distances + distances // 2 + ahead
            scores += tl.load(pointers, visible & real[:, None], 0.0) * (_LOG2_E / scale)
        peak, mass, mixed = _absorb(scores, v, None, visible, scale, peak, mass, mixed)
    _store_result(out, tokens * out_stride + heads * SIZE, real, mass, mixed, SIZE, PADDED)
