"""The scan of a recurrent layer as matmuls over chunks of tokens, for long query chunks.

Both rules add k u to the decayed state S, with one vector u for each token. Let f[i, j] be the
decay from token j to token i, and f[i] the decay from the chunk's start, where the state is S.

    delta:   u = T (v - f k S),  with T = (inverse(I + lower(gain k k')) * f) gain
    mamba2:  u = gain v
    both:    y = f q S + P u,    with P = (q k') * f

T and P do not depend on S, so `prepare_chunks` computes them for all chunks at once. `scan_chunks`
then carries S through a sequence's chunks. T and P are triangular, so their rows and columns for a
run of tokens are that run's own T and P. The scan can therefore stop at any token to save S.

S stays in float32, and operands are rounded to 16 bits. A token's bits depend on where its chunk
begins, so the batch-invariant mode does not use these kernels.

All heads of a group share q, so a token's whole output can be small by cancellation in q S and
q k'. Rounding to bfloat16 is too coarse for those products. They always take float16 operands,
which Mamba2 first scales into that type's range.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from ...recurrent import LENGTH_EPS
from ..attention.plan import SEQS_PER_LOAD
from ..attention.softmax import load_heads, store_heads

CHUNK = tl.constexpr(64)  # tokens in a chunk, and the fewest that a sequence must bring
FACTORS = tl.constexpr(3)  # for each token and head
_LEVELS = tl.constexpr(CHUNK.value.bit_length() - 1)
_LENGTH_EPS = tl.constexpr(LENGTH_EPS)
_LEAST_LOG_DECAY = tl.constexpr(-40.0)  # A decay of 0 would put infinities into the sums of logs.
_SAVES_PER_LOAD = tl.constexpr(1024)


@triton.jit
def _find(wanted, starts, replay_starts, num_seqs, BY_CHUNKS: tl.constexpr):
    """Count the sequences that these kernels take, or their chunks, and find number `wanted`.

    Return its sequence, which is at least `num_seqs` if there is none, and that one's first chunk.
    """
    seq, first_chunk = 0, 0
    for base in range(0, num_seqs, SEQS_PER_LOAD):
        seqs = base + tl.arange(0, SEQS_PER_LOAD)
        tokens = _differences(starts, seqs, num_seqs)
        is_taken = (tokens >= CHUNK) & (_differences(replay_starts, seqs, num_seqs) == 0)
        chunks = tl.where(is_taken, tl.cdiv(tokens, CHUNK), 0)
        counts = chunks if BY_CHUNKS else is_taken.to(tl.int32)
        earlier = (tl.cumsum(counts, 0) <= wanted).to(tl.int32)
        seq += tl.sum(earlier, 0)
        first_chunk += tl.sum(earlier * chunks, 0)
        wanted -= tl.sum(counts, 0)
    return seq, first_chunk


@triton.jit
def _differences(starts, seqs, num_seqs):
    real = seqs < num_seqs
    return tl.load(starts + seqs + 1, real, 0) - tl.load(starts + seqs, real, 0)


@triton.jit
def _tile(scratch, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the pointers to tile number `index` of a scratch of `[tiles, ROWS, COLUMNS]`."""
    within = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return scratch + index.to(tl.int64) * (ROWS * COLUMNS) + within


@triton.jit
def _normalised(x):
    return x * tl.rsqrt(tl.sum(x * x, 1) + _LENGTH_EPS)[:, None]


@triton.jit
def _scaled(x):
    """Return each row divided by its largest magnitude, in float16, and those magnitudes."""
    sizes = tl.maximum(tl.max(tl.abs(x), 1), 1e-30)
    return (x * (1 / sizes)[:, None]).to(tl.float16), sizes


@triton.jit
def _inverse(matrix):
    """Return the inverse of I plus the part of `matrix` below its diagonal.

    Each level joins pairs of inverted diagonal blocks, as block substitution does. The entries are
    at most about 1, so the products use float16 for its finer rounding.
    """
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    lower = tl.where(rows > columns, matrix, 0.0)
    inverse = (rows == columns).to(tl.float32) - tl.where((rows ^ columns) == 1, lower, 0.0)
    for level in tl.static_range(1, _LEVELS):
        corners = tl.where((rows ^ columns) >> level == 1, -lower, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["starts", "replay_starts", "num_seqs"])
def prepare_chunks(
    prepared,
    prepared_stride,
    starts,
    replay_starts,
    num_seqs,
    pairs,  # [chunks, groups, 2, CHUNK, PADDED]: the queries, always as float16, and the keys
    values,  # [chunks, heads, SLICES, COLUMNS, CHUNK]
    triangles,  # [chunks, heads, 1 + DELTA, CHUNK, CHUNK]: P and T
    # [chunks, heads, FACTORS, CHUNK]: log2 of the decay since the chunk began, and for Mamba2 the
    # gain and the query's scale
    factors,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SLICES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DELTA: tl.constexpr,
    QUERIES_AT: tl.constexpr,
    KEYS_AT: tl.constexpr,
    VALUES_AT: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Write whole tiles of what one head needs of one chunk, with zeros past the last token."""
    head, chunk = tl.program_id(0), tl.program_id(1)
    seq, first_chunk = _find(chunk, starts, replay_starts, num_seqs, True)
    if seq >= num_seqs:
        return
    first = tl.load(starts + seq) + (chunk - first_chunk) * CHUNK
    within = tl.arange(0, CHUNK)
    real = first + within < tl.load(starts + seq + 1)
    prepared += first.to(tl.int64) * prepared_stride
    rows = within * prepared_stride
    group = head // (HEADS // GROUPS)
    index = chunk * HEADS + head
    operand: tl.constexpr = pairs.dtype.element_ty

    q = load_heads(prepared + QUERIES_AT + group * KEY_SIZE, rows, real, KEY_SIZE, PADDED)
    k = load_heads(prepared + KEYS_AT + group * KEY_SIZE, rows, real, KEY_SIZE, PADDED)
    decays = tl.load(prepared + rows + CHANNELS + head, real, 1.0)
    gains = tl.load(prepared + rows + CHANNELS + HEADS + head, real, 0.0)
    factors += index * FACTORS * CHUNK + within
    if DELTA:
        q, k = (_normalised(q) * KEY_SIZE**-0.5).to(operand), _normalised(k).to(operand)
        scores = tl.dot(q, tl.trans(k))
    else:
        q, q_sizes = _scaled(q)
        scaled_k, k_sizes = _scaled(k)
        scores = tl.dot(q, tl.trans(scaled_k)) * q_sizes[:, None] * k_sizes[None, :]
        q, k = q.to(operand, bitcast=True), k.to(operand)
        tl.store(factors + CHUNK, gains)
        tl.store(factors + 2 * CHUNK, q_sizes)
    for part in tl.static_range(SLICES):
        begin = prepared + VALUES_AT + head * VALUE_SIZE + part * COLUMNS
        v = load_heads(begin, rows, real, min(COLUMNS, VALUE_SIZE - part * COLUMNS), COLUMNS)
        tl.store(_tile(values, index * SLICES + part, COLUMNS, CHUNK), tl.trans(v.to(operand)))
    if head % (HEADS // GROUPS) == 0:
        tl.store(_tile(pairs, (chunk * GROUPS + group) * 2, CHUNK, PADDED), q)
        tl.store(_tile(pairs, (chunk * GROUPS + group) * 2 + 1, CHUNK, PADDED), k)

    logs = tl.cumsum(tl.maximum(tl.log2(decays), _LEAST_LOG_DECAY), 0)
    tl.store(factors, logs)
    causal = within[:, None] >= within[None, :]
    fades = tl.exp2(tl.where(causal, logs[:, None] - logs[None, :], float("-inf")))
    tl.store(_tile(triangles, index * (1 + DELTA), CHUNK, CHUNK), (scores * fades).to(operand))
    if DELTA:
        solution = _inverse(tl.dot(k, tl.trans(k)) * gains[:, None]) * fades * gains[None, :]
        tl.store(_tile(triangles, index * 2 + 1, CHUNK, CHUNK), solution.to(operand))


@triton.jit
def _next_save(saves, begin, end):
    """Return the first token from `begin` on after which the state is saved, or else the last."""
    last = end - 1
    while begin < last:
        tokens = begin + tl.arange(0, _SAVES_PER_LOAD)
        is_saved = tl.load(saves + tokens, tokens < end, -1) >= 0
        last = tl.min(tl.where(is_saved, tokens, last), 0)
        begin += _SAVES_PER_LOAD
    return last


@triton.jit(do_not_specialize=["starts", "replay_starts", "num_seqs", "sources", "saves"])
def scan_chunks(
    starts,
    replay_starts,
    num_seqs,
    pairs,
    values,
    triangles,
    factors,
    sources,
    saves,
    skips,  # [heads], or None
    slots,
    slots_stride,
    out,
    out_stride,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SLICES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DELTA: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Take a slice of the value columns of one head's state through one sequence.

    Everything is transposed, so that each product's result is the next one's left operand and
    stays in registers.
    """
    seq, first_chunk = _find(tl.program_id(1), starts, replay_starts, num_seqs, False)
    if seq >= num_seqs:
        return
    head, part = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES
    group = head // (HEADS // GROUPS)
    in_head = part * COLUMNS + tl.arange(0, COLUMNS)
    columns, real = head * VALUE_SIZE + in_head, in_head < VALUE_SIZE
    start, end = tl.load(starts + seq), tl.load(starts + seq + 1)
    source = tl.load(sources + seq).to(tl.int64)
    state = load_heads(
        slots + source * slots_stride, columns * KEY_SIZE, real & (source >= 0), KEY_SIZE, PADDED
    )
    operand: tl.constexpr = pairs.dtype.element_ty
    queries = pairs.to(tl.pointer_type(tl.float16))
    within = tl.arange(0, CHUNK)

    begin = start
    while begin < end:  # Each turn ends at a token whose state may be saved.
        last = _next_save(saves, begin, end)
        done, skipped = first_chunk + (begin - start) // CHUNK, (begin - start) % CHUNK
        # The decay counts from the turn's first token, which may lie inside a chunk.
        before = factors + (done * HEADS + head) * FACTORS * CHUNK + skipped - 1
        log_before = tl.load(before, skipped > 0, 0.0)
        for chunk in tl.range(done, first_chunk + (last - start) // CHUNK + 1, num_stages=STAGES):
            index = chunk * HEADS + head
            first = start + (chunk - first_chunk) * CHUNK
            q = tl.load(_tile(queries, (chunk * GROUPS + group) * 2, CHUNK, PADDED))
            k = tl.load(_tile(pairs, (chunk * GROUPS + group) * 2 + 1, CHUNK, PADDED))
            v = tl.load(_tile(values, index * SLICES + part, COLUMNS, CHUNK)).to(tl.float32)
            scores = tl.load(_tile(triangles, index * (1 + DELTA), CHUNK, CHUNK))
            own_factors = factors + index * FACTORS * CHUNK
            logs = tl.load(own_factors + within)
            log_after = tl.load(own_factors + tl.minimum(last - first, CHUNK - 1))
            live = (within >= begin - first) & (within <= last - first)
            fades_in = tl.exp2(logs - log_before)[None, :]

            if DELTA:
                rounded = state.to(operand)
                solution = tl.load(_tile(triangles, index * 2 + 1, CHUNK, CHUNK))
                surprises = tl.where(live[None, :], v - tl.dot(rounded, tl.trans(k)) * fades_in, 0)
                changes = tl.dot(surprises.to(operand), tl.trans(solution))
                y = tl.dot(rounded, tl.trans(q)) * fades_in
            else:
                gains = tl.load(own_factors + CHUNK + within)
                changes = v * tl.where(live, gains, 0.0)[None, :]
                rounded, sizes = _scaled(state)
                fades_in *= tl.load(own_factors + 2 * CHUNK + within)[None, :]
                y = tl.dot(rounded, tl.trans(q)) * sizes[:, None] * fades_in
            if skips is not None:
                y += v * tl.load(skips + head)
            y = tl.dot(changes.to(operand), tl.trans(scores), y)
            fades_out = tl.where(live, tl.exp2(log_after - logs), 0.0)[None, :]
            state *= tl.exp2(log_after - log_before)
            state = tl.dot((changes * fades_out).to(operand), k, state)
            offsets = within[None, :] * out_stride + columns[:, None]
            rows = out + first.to(tl.int64) * out_stride
            tl.store(rows + offsets, y.to(out.dtype.element_ty), real[:, None] & live[None, :])
            log_before = 0.0
        save = tl.load(saves + last).to(tl.int64)
        target = slots + save * slots_stride
        store_heads(target, columns * KEY_SIZE, real & (save >= 0), state, KEY_SIZE, PADDED)
        begin = last + 1
