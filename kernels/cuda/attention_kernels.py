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

_SEARCHED = tl.constexpr(256)  # spans looked at in one load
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
    for base in range(0, spans, _SEARCHED):
        others = base + tl.arange(0, _SEARCHED)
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


@triton.jit(
    do_not_specialize=["starts", "lengths", "table_starts", "tables", "spans", "window"],
)
def attend_pages(
    queries,
    queries_stride,
    cache,
    cache_stride,
    out,
    out_stride,
    parts,  # [tokens, heads, splits, SIZE]; like the next, unused with one split
    log_masses,  # [tokens, heads, splits]
    starts,
    lengths,
    table_starts,
    tables,
    spans,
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
    BLOCK: tl.constexpr,
    EXTRA: tl.constexpr,  # if not 0, a key is this many dimensions and then its value
    EXTRA_PADDED: tl.constexpr,
):
    span, start, count, first_row = _locate(starts, spans, GROUP, ROWS)
    if first_row >= count * GROUP:
        return
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    tokens, heads, real = _rows(start, count, first_row, GROUP, ROWS)
    query_offsets = tokens * queries_stride + heads * (EXTRA + SIZE)
    q = _load_heads(queries + EXTRA, query_offsets, real, SIZE, PADDED)
    if EXTRA:
        q_extra = _load_heads(queries, query_offsets, real, EXTRA, EXTRA_PADDED)

    # The tile sees positions low to high. Outside them, tables hold -1 and the cache anything.
    before = tl.load(lengths + span) - count
    positions = before + (tokens - start).to(tl.int32)
    low = tl.maximum(before + first_row // GROUP + 1 - window, 0)
    high = before + tl.minimum((first_row + ROWS - 1) // GROUP + 1, count)
    share = tl.cdiv(tl.cdiv(high, KEYS) - low // KEYS, splits)
    begin = low // KEYS + split * share
    table = tables + tl.load(table_starts + span)

    peak = tl.full([ROWS], _LOW, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    if sinks is not None:  # counted once, by the first split
        peak = tl.where(split == 0, tl.load(sinks + heads) * _LOG2_E, peak)
        mass = tl.where(split == 0, 1.0, mass)
    for step in range(begin, tl.minimum(begin + share, tl.cdiv(high, KEYS))):
        seen = step * KEYS + tl.arange(0, KEYS)
        stored = (seen >= low) & (seen < high)
        blocks = tl.load(table + seen // BLOCK, stored, 0).to(tl.int64)
        entries = kv_head * BLOCK + seen % BLOCK
        offsets = blocks * cache_stride + entries * (EXTRA + SIZE)
        k_scales, v_scales = None, None
        if scales is not None:
            own = scales + blocks * (cache_stride // 4) + entries
            k_scales = tl.load(own, stored, 0.0)
            v_scales = tl.load(own + KV_HEADS * BLOCK, stored, 0.0)
        if EXTRA:
            k = _load_heads(cache, offsets, stored, EXTRA, EXTRA_PADDED)
            v = _load_heads(cache + EXTRA, offsets, stored, SIZE, PADDED).to(q.dtype)
            scores = _scores(q_extra, k, k_scales) + _scores(q, v, v_scales)
        else:
            k = _load_heads(cache, offsets, stored, SIZE, PADDED)
            v = _load_heads(cache + KV_HEADS * BLOCK * SIZE, offsets, stored, SIZE, PADDED)
            scores = _scores(q, k, k_scales)
        if v_scales is not None:  # a weight times a small scale would vanish in float16
            v, v_scales = v.to(q.dtype) * (1 / 128), v_scales * 128
        # As unsigned, a negative distance is huge: one comparison covers causality and the window.
        visible = (positions[:, None] - seen[None, :]).to(tl.uint32) < window.to(tl.uint32)
        peak, mass, mixed = _absorb(scores, v, v_scales, visible, scale, peak, mass, mixed)

    found = mass > 0
    mass = tl.where(found, mass, 1.0)
    mixed = mixed * (1 / mass)[:, None]
    if splits == 1:
        _store_heads(out, tokens * out_stride + heads * SIZE, real, mixed, SIZE, PADDED)
    else:
        places = (tokens * (KV_HEADS * GROUP) + heads) * splits + split
        tl.store(log_masses + places, tl.where(found, peak + tl.log2(mass), float("-inf")), real)
        _store_heads(parts, places * SIZE, real & found, mixed, SIZE, PADDED)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts,
    log_masses,
    splits,
    out,
    out_stride,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    indices, columns = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED)
    places = (token * tl.num_programs(1) + head) * splits + indices
    logs = tl.load(log_masses + places, indices < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    heads = _load_heads(parts, places * SIZE, logs > float("-inf"), SIZE, PADDED)
    mixed = tl.sum(heads * weights[:, None], 0) / tl.sum(weights, 0)
    target = out + token * out_stride + head * SIZE + columns
    tl.store(target, mixed.to(out.dtype.element_ty), columns < SIZE)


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

    peak = tl.full([ROWS], _LOW, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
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
    mixed = mixed * (1 / tl.where(real, mass, 1.0))[:, None]
    _store_heads(out, tokens * out_stride + heads * SIZE, real, mixed, SIZE, PADDED)
