"""Flash attention in Triton: over the paged cache, and over an encoder's segments.

A program handles a tile of rows for one KV head. A sequence's rows are the pairs of a new token and
a query head of that KV head. So the heads of a group share each load of K and V, and even one
decoding token fills several rows of a tensor-core matmul.

Triton compiles anew for each alignment of a pointer and for integers that are 1 or multiples of 16.
Whatever changes from step to step is therefore listed in `do_not_specialize`.
"""

# Triton grows tuples in unrolled loops, which mypy cannot type.
# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"

import triton
import triton.language as tl

from ..overlap import await_inputs, prefetch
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
from .softmax import (
    LOG2_E,
    absorb,
    empty_softmax,
    head_mask,
    hide,
    join,
    join_all,
    load_heads,
    load_partial,
    scores_of,
    store_partial,
    store_result,
)

_MOST_EARLY_ROWS = tl.constexpr(64)  # A taller tile has no registers to spare.
_LINE_BITS = tl.constexpr(1024)  # of the L2 cache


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
def _rows(start, count, first_row, kv_head, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Return each tile row's token and query head, and whether it lies in the query chunk."""
    rows = first_row + tl.arange(0, ROWS)
    heads = kv_head * GROUP + rows % GROUP
    return (start + rows // GROUP).to(tl.int64), heads, rows < count * GROUP


@triton.jit
def _program(KV_HEADS: tl.constexpr):
    """Return this program's row of the plan, and its KV head.

    Heads vary fastest, so that the longest tiles of all heads start first.
    """
    return tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS


@triton.jit(do_not_specialize=["tables", "window", "is_plan_new"])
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
    arrivals,  # [spare, KV heads] zeros, or None if `merge_pieces` follows
    is_plan_new,  # 0 if an earlier launch of this kernel has used the plan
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
    FIRST: tl.constexpr,  # `PagedKV.first`
    BAND: tl.constexpr,  # rows that are merged at once
    AHEAD: tl.constexpr,  # pieces whose loads are in flight together, in a merge
    OVERLAP: tl.constexpr = False,
):
    """Attend one tile, or one piece of it, to the paged cache. A piece goes to `parts`.

    With `arrivals`, the last of a tile's pieces to finish merges them all, which saves a launch.

    A launch that used the plan before has awaited it and the tables, so this one reads them early.
    """
    EARLY: tl.constexpr = OVERLAP and ROWS <= _MOST_EARLY_ROWS
    if not EARLY or is_plan_new:
        await_inputs(OVERLAP)
    program, kv_head = _program(KV_HEADS)
    plan += program * FIELDS
    pieces = tl.load(plan)
    if pieces == 0:
        await_inputs(EARLY)
        return
    piece, first_row, start, count, length, table_start = read_plan(plan, False)
    tokens, heads, real = _rows(start, count, first_row, kv_head, GROUP, ROWS)

    # The tile sees positions low to high. Outside them, tables hold -1 and the cache anything.
    before = length - count
    low = tl.maximum(before + first_row // GROUP + 1 - window, 0)
    high = before + tl.minimum((first_row + ROWS - 1) // GROUP + 1, count)
    # Every row sees the positions from `common_low` to `common_high`, so they need no mask.
    common_low, common_high = high - window, before + first_row // GROUP + 1
    positions = before + (tokens - start).to(tl.int32)
    store = (cache, cache_stride, tables + table_start, kv_head)
    if EARLY and not EXTRA:
        RUN: tl.constexpr = FIXED_RUN_KEYS // KEYS if INVARIANT else 1
        splits = FIXED_SPLITS if INVARIANT else pieces
        step = step_of(turns_before(low // KEYS, piece, splits, RUN), piece, splits, RUN)
        _prefetch_step(store, step, high, KV_HEADS, SIZE, PADDED, KEYS, BLOCK)
    await_inputs(EARLY)

    query_offsets = tokens * queries_stride + heads * (EXTRA + SIZE)
    q = load_heads(queries + EXTRA, query_offsets, real, SIZE, PADDED)
    q_extra = q
    if EXTRA:
        q_extra = load_heads(queries, query_offsets, real, EXTRA, EXTRA_PADDED)
    if lookahead is not None:  # each row's window ends later, and begins where it did
        ahead = tl.load(lookahead + tokens, real, 0)
        positions += ahead
        high = tl.max(tl.where(real, positions, 0), 0) + 1
        window = (window + ahead)[:, None]
    elif FIRST:  # each row's window begins no earlier than FIRST, or at its own position
        common_low = tl.maximum(common_low, FIRST)
        window = tl.minimum(window, tl.maximum(positions + 1 - FIRST, 1))[:, None]
    tile = (q, q_extra, heads, positions, low, high, common_low, common_high, window, scale)
    if INVARIANT:
        peak, mass, mixed = empty_softmax(ROWS, PADDED)
        for split in range(piece, tl.where(pieces > 1, piece + 1, used_splits(high))):
            split_peak, split_mass, split_mixed = _attend_split(
                tile, store, sinks, scales, soft_cap, split, FIXED_SPLITS, FIXED_RUN_KEYS // KEYS,
                KV_HEADS, SIZE, KEYS, BLOCK, EXTRA,
            )  # fmt: skip
            peak, mass, mixed = join(peak, mass, mixed, split_peak, split_mass, split_mixed)
    else:
        peak, mass, mixed = _attend_split(
            tile, store, sinks, scales, soft_cap, piece, pieces, 1,
            KV_HEADS, SIZE, KEYS, BLOCK, EXTRA,
        )  # fmt: skip

    # The rows are computed again, from volatile loads, so that they hold no registers in the loop.
    piece, first_row, start, count, _, _ = read_plan(plan, True)
    pieces = tl.load(plan, volatile=True)
    tokens, heads, real = _rows(start, count, first_row, kv_head, GROUP, ROWS)
    if pieces == 1:
        store_result(out, tokens * out_stride + heads * SIZE, real, mass, mixed, SIZE, PADDED)
        return
    indices = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    store_partial(parts, statistics, indices, real, peak, mass, mixed, SIZE)
    if arrivals is not None:
        first_piece = tl.program_id(0) - piece * KV_HEADS
        tl.debug_barrier()  # All threads have stored their rows before one of them says so.
        if tl.atomic_add(arrivals + first_piece, 1, sem="acq_rel") == pieces - 1:
            tl.store(arrivals + first_piece, 0)  # for the next layer
            for band in range(0, tl.minimum(ROWS, count * GROUP - first_row), BAND):
                _merge_band(
                    (parts, statistics, out, out_stride), (start, count, first_row), first_piece,
                    pieces, band, KV_HEADS, GROUP, SIZE, PADDED, ROWS, BAND, AHEAD, INVARIANT,
                )  # fmt: skip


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
    q, q_extra, heads, positions, low, high, common_low, common_high, window, scale = tile
    cache, cache_stride, table, kv_head = store
    PADDED: tl.constexpr = q.shape[1]
    peak, mass, mixed = empty_softmax(q.shape[0], PADDED)
    if sinks is not None:  # the sink is counted once, by the first split
        peak = tl.where(split == 0, tl.load(sinks + heads) * LOG2_E, peak)
        mass = tl.where(split == 0, 1.0, mass)
    begin = turns_before(low // KEYS, split, num_splits, RUN)
    end = turns_before(tl.cdiv(high, KEYS), split, num_splits, RUN)
    # The table is read a turn early, so that the loads of K and V never wait for it.
    next_blocks = _blocks(table, step_of(begin, split, num_splits, RUN), high, KEYS, BLOCK)
    for turn in range(begin, end):
        first = step_of(turn, split, num_splits, RUN) * KEYS
        seen = first + tl.arange(0, KEYS)
        stored = (seen >= low) & (seen < high)
        blocks = next_blocks.to(tl.int64)
        next_blocks = _blocks(table, step_of(turn + 1, split, num_splits, RUN), high, KEYS, BLOCK)
        entries = kv_head * BLOCK + (tl.arange(0, KEYS) if BLOCK <= KEYS else seen) % BLOCK
        offsets = blocks * cache_stride + entries * (EXTRA + SIZE)
        k_scales, v_scales = None, None
        if scales is not None:
            pointers = scales + blocks * (cache_stride // 4) + entries
            k_scales = tl.load(pointers, stored, 0.0)
            v_scales = tl.load(pointers + KV_HEADS * BLOCK, stored, 0.0)
        if EXTRA:
            k = load_heads(cache, offsets, stored, EXTRA, q_extra.shape[1])
            v = load_heads(cache + EXTRA, offsets, stored, SIZE, PADDED).to(q.dtype)
            scores = scores_of(q_extra, k, k_scales) + scores_of(q, v, v_scales)
            if scales is not None:  # Triton loads no tile ahead that it widens for two matmuls
                again = cache + EXTRA + offsets[:, None] + tl.arange(0, PADDED)[None, :]
                mask = head_mask(stored, SIZE, PADDED)
                v = tl.load(again, mask, 0, eviction_policy="evict_first")
        else:
            k = load_heads(cache, offsets, stored, SIZE, PADDED)
            v = load_heads(cache + KV_HEADS * BLOCK * SIZE, offsets, stored, SIZE, PADDED)
            scores = scores_of(q, k, k_scales)
        if soft_cap is not None:  # tanh(x) = 1 - 2 / (exp(2x) + 1)
            grown = tl.exp2(tl.minimum(scores * (2 * LOG2_E / soft_cap), 64.0))
            scores = soft_cap * (1 - 2 / (grown + 1))
        v = v.to(q.dtype)
        if v_scales is not None and q.dtype == tl.float16:  # a weight times a scale would vanish
            v, v_scales = v * (1 / 128), v_scales * 128
        at_edge = (first < common_low) | (first + KEYS > common_high)
        scores = hide(scores, at_edge, positions, seen, window.to(tl.uint32))
        peak, mass, mixed = absorb(scores, v, v_scales, scale, peak, mass, mixed)
    return peak, mass, mixed


@triton.jit
def _blocks(table, step, high, KEYS: tl.constexpr, BLOCK: tl.constexpr):
    """Return the block of each key of a step. Keys of one block share a load."""
    entries = step * KEYS // BLOCK + tl.arange(0, KEYS) // BLOCK
    return tl.load(table + tl.minimum(entries, (high - 1) // BLOCK))


@triton.jit
def _prefetch_step(
    store,
    step,
    high,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Ask for a step's keys and values to be brought into L2."""
    cache, cache_stride, table, kv_head = store
    LINE: tl.constexpr = min(PADDED, _LINE_BITS // cache.dtype.element_ty.primitive_bitwidth)
    blocks = tl.maximum(_blocks(table, step, high, KEYS, BLOCK), 0).to(tl.int64)
    entries = kv_head * BLOCK + (step * KEYS + tl.arange(0, KEYS)) % BLOCK
    lines = tl.arange(0, 2 * PADDED // LINE)
    within = tl.minimum(lines // 2 * LINE, SIZE - 1) + lines % 2 * (KV_HEADS * BLOCK * SIZE)
    prefetch(cache + (blocks * cache_stride + entries * SIZE)[:, None] + within[None, :])


@triton.jit
def merge_pieces(
    plan,
    parts,
    statistics,
    out,
    out_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    BAND: tl.constexpr,
    AHEAD: tl.constexpr,
    INVARIANT: tl.constexpr,
    OVERLAP: tl.constexpr = False,
):
    """Merge the pieces of each split tile. The first piece's programs each take a band of rows."""
    await_inputs(OVERLAP)
    program, _ = _program(KV_HEADS)
    plan += program * FIELDS
    pieces = tl.load(plan)
    piece, first_row, start, count, _, _ = read_plan(plan, False)
    band = tl.program_id(1) * BAND
    if (pieces > 0) & (piece == 0) & (first_row + band < count * GROUP):
        _merge_band(
            (parts, statistics, out, out_stride), (start, count, first_row), tl.program_id(0),
            pieces, band, KV_HEADS, GROUP, SIZE, PADDED, ROWS, BAND, AHEAD, INVARIANT,
        )  # fmt: skip


@triton.jit
def _merge_band(
    buffers,
    tile,
    first_piece,  # the program that computed it
    pieces,
    band,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    BAND: tl.constexpr,
    AHEAD: tl.constexpr,
    INVARIANT: tl.constexpr,
):
    """Merge `BAND` rows of a tile's pieces, and store the result."""
    parts, statistics, out, out_stride = buffers
    start, count, first_row = tile
    kv_head = first_piece % KV_HEADS
    tokens, heads, real = _rows(start, count, first_row + band, kv_head, GROUP, BAND)
    peak, mass, mixed = empty_softmax(BAND, PADDED)
    for done in tl.range(0, pieces, AHEAD, num_stages=1):
        loaded = ()
        for ahead in tl.static_range(AHEAD):
            program = first_piece + (done + ahead) * KV_HEADS
            indices = program * ROWS + band + tl.arange(0, BAND)
            exists = real & (done + ahead < pieces)
            loaded += (load_partial(parts, statistics, indices, exists, SIZE, PADDED),)
        if INVARIANT:  # as a program that computes all splits joins them
            for ahead in tl.static_range(AHEAD):
                split_peak, split_mass, split_mixed = loaded[ahead]
                peak, mass, mixed = join(peak, mass, mixed, split_peak, split_mass, split_mixed)
        else:
            peak, mass, mixed = join_all(peak, mass, mixed, loaded, AHEAD)
    store_result(out, tokens * out_stride + heads * SIZE, real, mass, mixed, SIZE, PADDED)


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
    tokens, heads, real = _rows(start, count, first_row, kv_head, GROUP, ROWS)
    q = load_heads(qkv, tokens * qkv_stride + heads * SIZE, real, SIZE, PADDED)

    peak, mass, mixed = empty_softmax(ROWS, PADDED)
    indices = (tokens - start).to(tl.int32)
    low = tl.maximum(first_row // GROUP - before, 0)
    high = tl.minimum((first_row + ROWS - 1) // GROUP + 1 + after, count)
    for first in range(low // KEYS * KEYS, high, KEYS):
        seen = first + tl.arange(0, KEYS)
        inside = seen < count
        offsets = (start + seen).to(tl.int64) * qkv_stride + (KV_HEADS * GROUP + kv_head) * SIZE
        k = load_heads(qkv, offsets, inside, SIZE, PADDED)
        v = load_heads(qkv + KV_HEADS * SIZE, offsets, inside, SIZE, PADDED)
        ahead = seen[None, :] - indices[:, None]
        visible = inside[None, :] & (ahead >= -before) & (ahead <= after)
        scores = scores_of(q, k, None)
        if bias is not None:
            pointers = bias + heads[:, None] * distances + distances // 2 + ahead
            scores += tl.load(pointers, visible & real[:, None], 0.0) * (LOG2_E / scale)
        scores = tl.where(visible, scores, float("-inf"))
        peak, mass, mixed = absorb(scores, v, None, scale, peak, mass, mixed)
    store_result(out, tokens * out_stride + heads * SIZE, real, mass, mixed, SIZE, PADDED)
