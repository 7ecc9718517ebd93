"""Flash attention in Triton: over the paged cache, and over an encoder's segments.

A program handles a tile of rows for one KV head. A span's rows are its (token, query head of that
KV head) pairs, so the heads of a group share each load of K and V, and even one decoding token
fills several rows of a tensor-core product.

Triton compiles anew for each alignment of a pointer and for integers that are 1 or multiples of 16.
Whatever changes from step to step is therefore listed in `do_not_specialize`.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .attention_pieces import (
    FIELDS,
    FIXED_LANES,
    FIXED_RUN_KEYS,
    SEARCHED,
    read_plan,
    step_of,
    turns_before,
    used_lanes,
)

MERGED_ROWS = tl.constexpr(16)
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOW = tl.constexpr(-1e30)  # below any score, yet finite, so that no -inf is taken from -inf


@triton.jit
def _locate(starts, spans, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The span of this program's tile, its first token and its count, and the tile's first row.

    Span s begins at tile starts[s] * GROUP // ROWS + s. That wastes at most one tile for each span,
    and lets the grid depend on nothing but the numbers of tokens and spans.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # late tiles are the longest: start with them
    span = -1
    for base in range(0, spans, SEARCHED):
        others = base + tl.arange(0, SEARCHED)
        firsts = tl.load(starts + others, others < spans, 0) * GROUP // ROWS + others
        span += tl.sum(((firsts <= tile) & (others < spans)).to(tl.int32), 0)
    start = tl.load(starts + span)
    count = tl.load(starts + span + 1) - start
    return span, start, count, (tile - start * GROUP // ROWS - span) * ROWS


@triton.jit
def _rows(start, count, first_row, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The token and the query head of each row of the tile, and whether it lies in the span."""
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
    """One step of the online softmax, in base 2."""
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
def _nothing(ROWS: tl.constexpr, PADDED: tl.constexpr):
    """A softmax's peak, mass and weighted sum before any key."""
    peak, mass = tl.full([ROWS], _LOW, tl.float32), tl.zeros([ROWS], tl.float32)
    return peak, mass, tl.zeros([ROWS, PADDED], tl.float32)


@triton.jit
def _join(peak, mass, mixed, own_peak, own_mass, own_mixed):
    """Add a lane to those before it. One that saw no key changes no bit.

    Each product is written as an fma or feeds one, which leaves the compiler nothing to fuse.
    """
    new_peak = tl.maximum(peak, own_peak)
    decay, own_decay = tl.exp2(peak - new_peak), tl.exp2(own_peak - new_peak)
    mass = tl.fma(mass, decay, own_mass * own_decay)
    decays = tl.broadcast_to(decay[:, None], mixed.shape)
    return new_peak, mass, tl.fma(mixed, decays, own_mixed * own_decay[:, None])


@triton.jit
def _store_result(out, offsets, real, mass, mixed, SIZE: tl.constexpr, PADDED: tl.constexpr):
    mixed = mixed * (1 / tl.where(mass > 0, mass, 1.0))[:, None]
    _store_heads(out, offsets, real, mixed, SIZE, PADDED)


@triton.jit
def _places(program, rows, ROWS: tl.constexpr):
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
    scales,  # of the first block of an int8 cache, or None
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
    tile = (q, q_extra, heads, before + (tokens - start).to(tl.int32), low, high, window, scale)
    store = (cache, cache_stride, tables + table_start)
    if INVARIANT:
        peak, mass, mixed = _nothing(ROWS, PADDED)
        for lane in range(piece, tl.where(pieces > 1, piece + 1, used_lanes(high))):
            own_peak, own_mass, own_mixed = _attend_lane(
                tile, store, sinks, scales, lane, FIXED_LANES, FIXED_RUN_KEYS // KEYS,
                KV_HEADS, SIZE, KEYS, BLOCK, EXTRA,
            )  # fmt: skip
            peak, mass, mixed = _join(peak, mass, mixed, own_peak, own_mass, own_mixed)
    else:
        peak, mass, mixed = _attend_lane(
            tile, store, sinks, scales, piece, pieces, 1, KV_HEADS, SIZE, KEYS, BLOCK, EXTRA
        )

    # Worked out again, from loads that cannot be merged with the first, to free their registers.
    _, first_row, start, count, _, _ = read_plan(plan, True)
    tokens, heads, real = _rows(start, count, first_row, GROUP, ROWS)
    if tl.load(plan, volatile=True) == 1:
        _store_result(out, tokens * out_stride + heads * SIZE, real, mass, mixed, SIZE, PADDED)
    else:
        places = _places(tl.program_id(0), tl.arange(0, ROWS), ROWS)
        tl.store(statistics + 2 * places, peak, real)
        tl.store(statistics + 2 * places + 1, mass, real)
        _store_heads(parts, places * SIZE, real, mixed, SIZE, PADDED)


@triton.jit
def _attend_lane(
    tile,
    store,
    sinks,
    scales,
    lane,
    lanes,
    RUN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    EXTRA: tl.constexpr,
):
    """A step covers the same positions for every tile, and one that a row cannot see adds zeros."""
    q, q_extra, heads, positions, low, high, window, scale = tile
    cache, cache_stride, table = store
    PADDED: tl.constexpr = q.shape[1]
    peak, mass, mixed = _nothing(q.shape[0], PADDED)
    if sinks is not None:  # counted once, by the first lane
        peak = tl.where(lane == 0, tl.load(sinks + heads) * _LOG2_E, peak)
        mass = tl.where(lane == 0, 1.0, mass)
    end = turns_before(tl.cdiv(high, KEYS), lane, lanes, RUN)
    for turn in range(turns_before(low // KEYS, lane, lanes, RUN), end):
        seen = step_of(turn, lane, lanes, RUN) * KEYS + tl.arange(0, KEYS)
        stored = (seen >= low) & (seen < high)
        blocks = tl.load(table + seen // BLOCK, stored, 0).to(tl.int64)
        entries = tl.program_id(1) * BLOCK + seen % BLOCK
        offsets = blocks * cache_stride + entries * (EXTRA + SIZE)
        k_scales, v_scales = None, None
        if scales is not None:
            own = scales + blocks * (cache_stride // 4) + entries
            k_scales = tl.load(own, stored, 0.0)
            v_scales = tl.load(own + KV_HEADS * BLOCK, stored, 0.0)
        if EXTRA:
            k = _load_heads(cache, offsets, stored, EXTRA, q_extra.shape[1])
            v = _load_heads(cache + EXTRA, offsets, stored, SIZE, PADDED).to(q.dtype)
            scores = _scores(q_extra, k, k_scales) + _scores(q, v, v_scales)
            if scales is not None:  # Triton loads no tile ahead that it widens for two products
                again = cache + EXTRA + offsets[:, None] + tl.arange(0, PADDED)[None, :]
                v = tl.load(again, _mask(stored, SIZE, PADDED), 0, eviction_policy="evict_first")
        else:
            k = _load_heads(cache, offsets, stored, SIZE, PADDED)
            v = _load_heads(cache + KV_HEADS * BLOCK * SIZE, offsets, stored, SIZE, PADDED)
            scores = _scores(q, k, k_scales)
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
    """The programs of a tile's first piece join all of them in order, each for a band of rows."""
    plan += tl.program_id(0) * FIELDS
    pieces = tl.load(plan)
    if pieces == 0:
        return
    piece, first_row, start, count, _, _ = read_plan(plan, False)
    band = tl.program_id(2) * MERGED_ROWS
    if (piece > 0) | (first_row + band >= count * GROUP):
        return
    tokens, heads, real = _rows(start, count, first_row + band, GROUP, MERGED_ROWS)
    peak, mass, mixed = _nothing(MERGED_ROWS, PADDED)
    for later in tl.range(pieces, num_stages=3):
        places = _places(tl.program_id(0) + later, band + tl.arange(0, MERGED_ROWS), ROWS)
        own_peak = tl.load(statistics + 2 * places, real, 0.0)
        own_mass = tl.load(statistics + 2 * places + 1, real, 0.0)
        own_mixed = _load_heads(parts, places * SIZE, real, SIZE, PADDED)
        peak, mass, mixed = _join(peak, mass, mixed, own_peak, own_mass, own_mixed)
    _store_result(out, tokens * out_stride + heads * SIZE, real, mass, mixed, SIZE, PADDED)


@triton.jit(do_not_specialize=["starts", "spans", "before", "after"])
def attend_segments(
    qkv,
    qkv_stride,
    out,
    out_stride,
    starts,
    spans,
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
    _, start, count, first_row = _locate(starts, spans, GROUP, ROWS)
    if first_row >= count * GROUP:
        return
    kv_head = tl.program_id(1)
    tokens, heads, real = _rows(start, count, first_row, GROUP, ROWS)
    q = _load_heads(qkv, tokens * qkv_stride + heads * SIZE, real, SIZE, PADDED)

    peak, mass, mixed = _nothing(ROWS, PADDED)
    places = (tokens - start).to(tl.int32)
    low = tl.maximum(first_row // GROUP - before, 0)
    high = tl.minimum((first_row + ROWS - 1) // GROUP + 1 + after, count)
    for first in range(low // KEYS * KEYS, high, KEYS):
        seen = first + tl.arange(0, KEYS)
        inside = seen < count
        offsets = (start + seen).to(tl.int64) * qkv_stride + (KV_HEADS * GROUP + kv_head) * SIZE
        k = _load_heads(qkv, offsets, inside, SIZE, PADDED)
        v = _load_heads(qkv + KV_HEADS * SIZE, offsets, inside, SIZE, PADDED)
        ahead = seen[None, :] - places[:, None]
        visible = inside[None, :] & (ahead >= -before) & (ahead <= after)
        scores = _scores(q, k, None)
        if bias is not None:
            own = bias + heads[:, None] * distances + distances // 2 + ahead
            scores += tl.load(own, visible & real[:, None], 0.0) * (_LOG2_E / scale)
        peak, mass, mixed = _absorb(scores, v, None, visible, scale, peak, mass, mixed)
    _store_result(out, tokens * out_stride + heads * SIZE, real, mass, mixed, SIZE, PADDED)
