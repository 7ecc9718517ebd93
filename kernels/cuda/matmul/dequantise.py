"""Dequantises tiles of a weight in registers. No other kernel knows the layout of `layouts.py`."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .layouts import DEPTH as _PADDED_DEPTH

_PADDING = tl.constexpr(_PADDED_DEPTH)


@triton.jit
def weight_tile(
    data, planes, rows, inside, row_count, inputs, first, LAYOUT: tl.constexpr, DEPTH: tl.constexpr
):
    """Return the weights `[rows, DEPTH]` that start at input `first`, in the type of `data`.

    `data` is the packed matrix, viewed as the activations' type. `inside` masks the rows.
    """
    dtype: tl.constexpr = data.dtype.element_ty
    data = data.to(tl.pointer_type(tl.uint8))
    if LAYOUT.kind == "plain":
        columns = first + tl.arange(0, DEPTH)[None, :]
        start = (data + planes[0]).to(tl.pointer_type(dtype))
        offsets = rows.to(tl.int64)[:, None] * inputs + columns
        tile = tl.load(start + offsets, inside[:, None] & (columns < inputs), 0.0)
    else:
        codes = _fields(data + planes[0], rows, inside, inputs, first, LAYOUT.low_bits, DEPTH)
        if LAYOUT.high_bits:
            high = _fields(data + planes[1], rows, inside, inputs, first, LAYOUT.high_bits, DEPTH)
            codes |= high << LAYOUT.low_bits
        GROUP: tl.constexpr = min(LAYOUT.group, DEPTH)
        groups = first + tl.arange(0, DEPTH // GROUP) * GROUP
        where = (rows[:, None], groups[None, :], inside[:, None] & (groups < inputs)[None, :])
        values = tl.reshape(_values(codes, LAYOUT), [rows.shape[0], DEPTH // GROUP, GROUP])
        scales = _product(data, planes, row_count, where, LAYOUT, 0, LAYOUT.scales)
        if len(LAYOUT.spans) > LAYOUT.scales:
            END: tl.constexpr = len(LAYOUT.spans)
            offsets = _product(data, planes, row_count, where, LAYOUT, LAYOUT.scales, END)
            values = tl.fma(values, tl.broadcast_to(scales, values.shape), -offsets)
        else:
            values *= scales
        tile = tl.reshape(values, [rows.shape[0], DEPTH]).to(dtype)
    return tile


@triton.jit
def _fields(plane, rows, inside, inputs, first, BITS: tl.constexpr, DEPTH: tl.constexpr):
    """Load a tile of a plane's `BITS`-wide fields, and unpack each to an int32."""
    starts = rows.to(tl.int64) * (tl.cdiv(inputs, _PADDING) * (_PADDING * BITS // 8))
    columns = first // DEPTH * (DEPTH * BITS // 8) + tl.arange(0, DEPTH * BITS // 8)
    fields = tl.load(plane + starts[:, None] + columns[None, :], inside[:, None], 0).to(tl.int32)
    for halving in tl.static_range(3):
        if 4 >> halving >= BITS:
            fields = tl.interleave(fields & ((1 << (4 >> halving)) - 1), fields >> (4 >> halving))
    return fields


@triton.jit
def _values(codes, LAYOUT: tl.constexpr):
    """Return the float32 value that each code stands for."""
    if LAYOUT.kind == "e4m3":
        values = _small_float(codes, 7, 7) * 256.0
    elif LAYOUT.kind == "e2m1":
        values = _small_float(codes, 3, 9) * 32768.0  # doubled
    elif LAYOUT.kind == "integer":
        values = _exactly(codes, LAYOUT.table[0])
    else:
        odd = codes & 4 != 0
        early = tl.where(odd, LAYOUT.table[1], LAYOUT.table[0])
        late = tl.where(odd, LAYOUT.table[3], LAYOUT.table[2])
        word = tl.where(codes < 8, early, late)
        values = _exactly((word >> (codes & 3) * 8 & 255) ^ 128, -128)
    return values


@triton.jit
def _exactly(codes, LEAST: tl.constexpr):
    """Return codes + LEAST as floats, via the bits of 2^23 + codes, which beats a conversion."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 - LEAST)


@triton.jit
def _small_float(codes, SIGN: tl.constexpr, SHIFT: tl.constexpr):
    """Decode an FP8 or FP4 number, up to a power of two, by moving its bits into a float16.

    sm_80 has no FP8 instructions.
    """
    bits = (codes >> SIGN << 15) | (codes & ((1 << SIGN) - 1)) << SHIFT
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _product(
    data, planes, row_count, where, LAYOUT: tl.constexpr, FIRST: tl.constexpr, END: tl.constexpr
):
    """Return the product of the factors from FIRST to END, as `[rows, groups, 1]`."""
    rows, groups, inside = where
    product = 1.0
    for factor in tl.static_range(FIRST, END):
        indices = groups // LAYOUT.spans[factor] * row_count + rows
        plane = data + planes[2 + factor]
        product = product * _numbers(
            plane, indices, inside, tl.constexpr(LAYOUT.numbers[factor]), LAYOUT.number_bits[factor]
        )
    return product[:, :, None]  # type: ignore[index]


@triton.jit
def _numbers(plane, indices, inside, NUMBER: tl.constexpr, BITS: tl.constexpr):
    """Load values of a factor as float32.

    It loads the whole word around each, since Triton prefetches nothing narrower.
    """
    words = tl.load(plane.to(tl.pointer_type(tl.int32)) + indices // (32 // BITS), inside, 0)
    bits = words >> indices % (32 // BITS) * BITS
    if NUMBER == "e4m3":
        numbers = _small_float(bits & 255, 7, 7) * 256.0
    elif NUMBER == "e8m0":
        numbers = tl.maximum((bits & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif NUMBER == "int8":
        numbers = _exactly(bits & 255 ^ 128, -128)
    elif NUMBER == "float16":
        numbers = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        numbers = (bits << 32 - BITS).to(tl.float32, bitcast=True)
    return numbers


@triton.jit(do_not_specialize=["tokens", "count"])
def embed_block(
    tokens,
    count,
    data,
    planes,
    row_count,
    first_row,
    outputs,
    inputs,
    order,  # or None
    scale,
    out,
    out_stride,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Write the embeddings of those tokens whose rows lie in one block of a packed table."""
    indices, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * _PADDING
    rows = tl.load(tokens + indices, indices < count, -1) - first_row
    inside = (rows >= 0) & (rows < outputs)
    tile = weight_tile(data, planes, rows, inside, row_count, inputs, first, LAYOUT, _PADDING)
    columns = first + tl.arange(0, _PADDING)
    used = columns < inputs
    if order is not None:
        columns = tl.load(order + columns, used, 0)
    out += indices.to(tl.int64)[:, None] * out_stride + columns[None, :]
    tl.store(out, (tile.to(tl.float32) * scale).to(tile.dtype), inside[:, None] & used[None, :])


@triton.jit(do_not_specialize=["picks_per_row"])
def reorder(
    x, x_stride, picks_per_row, experts, order, order_stride, inputs, out, WIDTH: tl.constexpr
):
    """Permute each row of inputs to its matrix's act-order. `experts` may be None."""
    pick, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    if experts is not None:
        order += tl.load(experts + pick).to(tl.int64) * order_stride
    used = columns < inputs
    sources = pick // picks_per_row * x_stride + tl.load(order + columns, used, 0)
    tl.store(out + pick * inputs + columns, tl.load(x + sources, used), used)
