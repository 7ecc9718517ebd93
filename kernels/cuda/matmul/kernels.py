"""Matmuls in Triton: for quantised weights, for experts, and for the batch-invariant mode.

A program takes a tile of rows and a band of outputs. The weight is the left operand, which the
tensor cores can take from the registers where it is expanded. That also gives one token and a
thousand the same instruction, and so the same order within a sum.

The inputs may be split into segments (split-K). Each is summed from zero, and the segments are
added in order: by one program, or by `finish` where each had its own. Both give the same bits.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from ..overlap import await_inputs
from .dequantise import row_scales, tile_scales, weight_tile

_NEIGHBOURS = tl.constexpr(8)  # tiles that run together, and share weights in the L2 cache


@triton.jit
def place_of(program, tiles, bands):
    """Return the tile of rows and the band of outputs that a program takes."""
    return tl.swizzle2d(program // bands, program % bands, tiles, bands, _NEIGHBOURS)


@triton.jit
def activated(x, ups, alpha, limit, KIND: tl.constexpr):
    """Apply the activation KIND to `x`, and multiply by `ups` unless that is None."""
    if KIND == "clipped":
        x = tl.minimum(x, limit)
        x = x / (1 + tl.exp(-alpha * x))
        ups = tl.minimum(tl.maximum(ups, -limit), limit) + 1
    elif KIND == "relu2":
        x = tl.maximum(x, 0.0) * x
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.70710678))
    elif KIND == "gelu_tanh":
        x = x / (1 + tl.exp(-1.59576912 * (x + 0.044715 * x * x * x)))
    elif KIND == "silu":
        x = x / (1 + tl.exp(-x))
    else:
        tl.static_assert(KIND == "identity")
    return x if ups is None else x * ups


@triton.jit(do_not_specialize=["x_scales_stride", "count", "picks_per_row", "segment"])
def multiply(
    x,
    x_stride,
    x_step,  # the stride from one head to the next, where each has a matrix
    x_scales,  # [groups, rows] if `x` is FP8, or else None
    x_scales_stride,
    count,  # the number of rows
    picks_per_row,
    order,  # with `tiles`, the picks by expert; or both None
    tiles,
    data,
    data_stride,
    planes,
    row_count,
    biases,
    biases_stride,
    inputs,
    outputs,
    segment,  # the number of inputs in a segment
    out,
    out_stride,
    out_step,  # the stride from one head or one segment to the next
    alpha,
    limit,
    LAYOUT: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    FOLDS: tl.constexpr,  # one program takes every segment
    RAGGED: tl.constexpr,  # whether the last step has fewer than DEPTH inputs
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr = False,
):
    """out[pick] = KIND(x[pick // picks_per_row] @ its matrix.T + bias), times any second half."""
    await_inputs(OVERLAP)
    BAND: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    bands, program = tl.cdiv(outputs, BAND), tl.program_id(0)
    tile, band = place_of(program, tl.num_programs(0) // bands, bands)
    if tiles is None:
        matrix, indices = tl.program_id(2).to(tl.int64), tile * ROWS + tl.arange(0, ROWS)
        used, picks = indices < count, indices.to(tl.int64)
        tokens = picks
        x += matrix * x_step
    else:
        start, end = tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
        if start == end:
            return
        matrix, indices = tl.load(tiles + 3 * tile).to(tl.int64), start + tl.arange(0, ROWS)
        used = indices < end
        picks = tl.load(order + indices, used, 0)
        tokens, picks = (picks // picks_per_row).to(tl.int64), picks.to(tl.int64)
    rows = band * BAND + tl.arange(0, COLUMNS) % BAND + tl.arange(0, COLUMNS) // BAND * outputs
    rows = tl.minimum(rows, row_count - 1)  # The sums of rows beyond the matrix are never stored.
    weight = ((data + matrix * data_stride).to(tl.pointer_type(tl.uint8)), planes, rows, inputs)
    source = (x + tokens * x_stride, used, tokens, x_scales_stride)

    begin = tl.program_id(1) * segment
    sums = _segment(source, x_scales, weight, begin, segment, LAYOUT, RAGGED, DEPTH, STAGES)
    if biases is not None:
        real = (rows < outputs * (COLUMNS // BAND)) & (begin == 0)
        sums += tl.load(biases + matrix * biases_stride + rows, real, 0.0).to(tl.float32)[:, None]
    if FOLDS:
        for later in range(segment, inputs, segment):
            sums += _segment(
                source, x_scales, weight, later, segment, LAYOUT, RAGGED, DEPTH, STAGES
            )

    ups = None
    if GATED:
        sums, ups = tl.split(tl.permute(tl.reshape(sums, [2, BAND, ROWS]), [1, 2, 0]))
    sums = activated(sums, ups, alpha, limit, KIND)
    columns = (band * BAND + tl.arange(0, BAND))[:, None]
    out += (tl.program_id(1) + tl.program_id(2)).to(tl.int64) * out_step
    out += picks[None, :] * out_stride + columns
    tl.store(out, sums.to(out.dtype.element_ty), used[None, :] & (columns < outputs))


@triton.jit
def _segment(
    source,
    x_scales,
    weight,
    begin,
    segment,
    LAYOUT: tl.constexpr,
    RAGGED: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Return the float32 sums `[weight rows, tile rows]` over one segment of the inputs."""
    x, used, tokens, x_scales_stride = source
    _, _, rows, inputs = weight
    DTYPE: tl.constexpr = x.dtype.element_ty
    sums = tl.zeros([rows.shape[0], used.shape[0]], tl.float32)
    end = tl.cdiv(tl.minimum(begin + segment, inputs), DEPTH)
    for step in tl.range(begin // DEPTH, end, num_stages=STAGES):  # This loads scales ahead too.
        first = step * DEPTH
        columns = first + tl.arange(0, DEPTH)
        inside = columns < inputs if RAGGED else tl.full([DEPTH], True, tl.int1)
        values = tl.load(x[None, :] + columns[:, None], used[None, :] & inside[:, None], 0.0)
        tile = weight_tile(weight, first, inside, LAYOUT, DEPTH, DTYPE)
        if DTYPE.is_fp8() and LAYOUT.group_scales:
            tl.static_assert(LAYOUT.group == DEPTH)
            scales = tile_scales(weight, first, LAYOUT)
            scales *= tl.load(x_scales + step * x_scales_stride + tokens, used, 0.0)[None, :]
            sums = tl.fma(tl.dot(tile, values), scales, sums)
        else:
            sums = tl.dot(tile, values, sums, input_precision="ieee")
    if DTYPE.is_fp8() and not LAYOUT.group_scales:
        sums *= tl.load(x_scales + tokens, used, 0.0)[None, :]
    if LAYOUT.scales > LAYOUT.group_scales:
        sums *= row_scales(weight, LAYOUT)
    return sums


@triton.jit(do_not_specialize=["segments"])
def finish(
    sums,  # [segments, rows, outputs, or twice as many if GATED]
    segments,
    outputs,
    out,
    out_stride,
    alpha,
    limit,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr = False,
):
    """Add a row's segments in order, apply the activation, and store the result."""
    await_inputs(OVERLAP)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside, width = columns < outputs, outputs * (2 if GATED else 1)
    sums += row * width + columns
    total, ups = tl.load(sums, inside).to(tl.float32), None
    if GATED:  # a gated matmul has one segment
        ups = tl.load(sums + outputs, inside).to(tl.float32)
    for _ in range(1, segments):
        sums += tl.num_programs(0) * width
        total += tl.load(sums, inside)
    total = activated(total, ups, alpha, limit, KIND)
    tl.store(out + row * out_stride + columns, total.to(out.dtype.element_ty), inside)
