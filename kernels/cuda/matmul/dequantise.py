"""Widens tiles of a quantised weight in registers, from the layout of `layouts.py`.

Two neighbouring weights share a 32-bit register, a pair, and each instruction works on both. A
code's value is exact in 16 bits. For a matmul, its group's scale is rounded to 16 bits too.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from ..overlap import await_inputs
from . import layouts

_PADDING = tl.constexpr(layouts.DEPTH)
_BAND = tl.constexpr(layouts.BAND)
_BOTH = tl.constexpr(0x10001)  # Times this, a 16-bit pattern fills both halves of a pair.


@triton.jit
def weight_tile(
    weight, first, inside, LAYOUT: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr
):
    """Return the weights `[rows, DEPTH]` that start at input `first`, without `row_scales`.

    `weight` is the matrix's bytes, where its planes begin, some rows, and the number of inputs.
    `inside` masks the inputs of a weight whose rows are not padded.
    """
    data, planes, rows, inputs = weight
    if LAYOUT.kind == "plain" or DTYPE.is_fp8():
        columns = first + tl.arange(0, DEPTH)[None, :]
        start = (data + planes[0]).to(tl.pointer_type(DTYPE))
        tile = tl.load(start + rows.to(tl.int64)[:, None] * inputs + columns, inside[None, :], 0.0)
    elif DTYPE.is_fp32():
        tile = _float_tile(weight, first, LAYOUT, DEPTH)
    else:
        pairs = _value_pairs(weight, first, LAYOUT, DEPTH, DTYPE)
        scales, offsets = _group_factors(weight, first, LAYOUT, DEPTH)
        if LAYOUT.kind == "e4m3":  # This overflows only if a scale is 256 or more.
            scales *= 256.0 if DTYPE.is_fp16() else 2.0**120
        if LAYOUT.group_scales or LAYOUT.kind == "e4m3":
            GROUPS: tl.constexpr = scales.shape[1]
            pairs = tl.reshape(pairs, [rows.shape[0], GROUPS, DEPTH // 2 // GROUPS])
            scales, offsets = _twice(scales, DTYPE)[:, :, None], _twice(-offsets, DTYPE)[:, :, None]
            pairs = tl.reshape(_fma(pairs, scales, offsets, DTYPE), [rows.shape[0], DEPTH // 2])
        tile = _halves(pairs, DTYPE)
    return tile


@triton.jit
def row_scales(weight, LAYOUT: tl.constexpr):
    """Return `[rows, 1]` of the scales that `weight_tile` leaves to be applied to the sums."""
    return _product(weight, tl.zeros([1], tl.int32), LAYOUT, LAYOUT.group_scales, LAYOUT.scales)


@triton.jit
def tile_scales(weight, first, LAYOUT: tl.constexpr):
    """Return `[rows, 1]` of the scales of an FP8 tile, which `weight_tile` cannot apply in FP8."""
    return _product(weight, first + tl.zeros([1], tl.int32), LAYOUT, 0, LAYOUT.group_scales)


@triton.jit
def _group_factors(weight, first, LAYOUT: tl.constexpr, DEPTH: tl.constexpr):
    """Return the float32 scales and offsets `[rows, groups]` of a tile's centred values."""
    # Given fewer values than threads, Triton would have every thread load most of them.
    GROUP: tl.constexpr = min(LAYOUT.group, DEPTH // 2)
    groups = first + tl.arange(0, DEPTH // GROUP) * GROUP
    scales = _product(weight, groups, LAYOUT, 0, LAYOUT.group_scales)
    if len(LAYOUT.spans) > LAYOUT.scales:
        offsets = _product(weight, groups, LAYOUT, LAYOUT.scales, len(LAYOUT.spans))
        if LAYOUT.centre:
            offsets = tl.fma(scales, -1.0 * LAYOUT.centre, offsets)
    else:
        offsets = tl.zeros(scales.shape, tl.float32)
    return scales, offsets


@triton.jit
def _float_tile(weight, first, LAYOUT: tl.constexpr, DEPTH: tl.constexpr):
    """Do what `weight_tile` does for a quantised weight, but scale in float32."""
    values = _halves(_value_pairs(weight, first, LAYOUT, DEPTH, tl.float16), tl.float16)
    values = values.to(tl.float32) * (256.0 if LAYOUT.kind == "e4m3" else 1.0)
    scales, offsets = _group_factors(weight, first, LAYOUT, DEPTH)
    values = tl.reshape(values, [scales.shape[0], scales.shape[1], DEPTH // scales.shape[1]])
    values = tl.fma(values, tl.broadcast_to(scales[:, :, None], values.shape), -offsets[:, :, None])
    return tl.reshape(values, [scales.shape[0], DEPTH])


@triton.jit
def _value_pairs(weight, first, LAYOUT: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr):
    """Return `[rows, DEPTH // 2]` pairs of what the codes stand for, less the layout's centre.

    An FP8 value comes out too small, by 2^8 in float16 and by 2^120 in bfloat16.
    """
    HALF: tl.constexpr = DTYPE.is_fp16()
    ONE: tl.constexpr = 0x3C00 if HALF else 0x3F80
    # The bits of 1024 or 128. An integer in its lowest bits is added to that number.
    BASE: tl.constexpr = 0x6400 if HALF else 0x4300
    MASK: tl.constexpr = (1 << LAYOUT.low_bits + LAYOUT.high_bits) - 1
    codes = _field_pairs(weight, 0, first, LAYOUT, DEPTH)
    if LAYOUT.high_bits:
        LOW: tl.constexpr = (1 << LAYOUT.low_bits) - 1
        high = _field_pairs(weight, 1, first, LAYOUT, DEPTH) << LAYOUT.low_bits
        codes = _masked_or(codes, LOW, high & (MASK - LOW) * _BOTH)
    if LAYOUT.kind == "e4m3":  # Each code comes with its sign extended.
        pairs = codes << (7 if HALF else 4) & (0xBF80 if HALF else 0x87F0) * _BOTH
    elif LAYOUT.kind == "e2m1":
        pairs = _masked_or(codes << 12, 0x8000, (codes & 7 * _BOTH) << (9 if HALF else 6))
        pairs = _fma(pairs, _pair(0x7800 if HALF else 0x7F00), _pair(0), DTYPE)  # 2^15 or 2^127
    elif LAYOUT.kind == "integer":
        ZERO: tl.constexpr = LAYOUT.centre - LAYOUT.table[0]  # the code whose value becomes 0
        minus = _twice(tl.full([], -(1024 if HALF else 128) - ZERO, tl.float32), DTYPE)
        pairs = _fma(_masked_or(codes, MASK, _pair(BASE)), _pair(ONE), minus, DTYPE)
    else:
        if LAYOUT.kind == "table":
            codes = _looked_up(codes & MASK * _BOTH, LAYOUT)
        # The seven lower bits of an int8 are added, and 128 is taken off if the eighth is set.
        minus = _masked_or(codes, 0x80, _pair(0x8000 | BASE))
        pairs = _fma(_masked_or(codes, 0x7F, _pair(BASE)), _pair(ONE), minus, DTYPE)
    return pairs


@triton.jit
def _field_pairs(weight, PLANE: tl.constexpr, first, LAYOUT: tl.constexpr, DEPTH: tl.constexpr):
    """Load a tile of a plane's fields, as the lowest bits of `[rows, DEPTH // 2]` pairs."""
    data, planes, rows, inputs = weight
    BITS: tl.constexpr = LAYOUT.high_bits if PLANE else LAYOUT.low_bits
    WORDS: tl.constexpr = DEPTH * BITS // 32
    PER_TILE: tl.constexpr = _PADDING // DEPTH
    tiles, part = tl.cdiv(inputs, _PADDING), first // DEPTH
    if LAYOUT.kind == "e4m3":
        starts = rows.to(tl.int64) * tiles
    else:
        starts = (rows // _BAND).to(tl.int64) * tiles * _BAND + rows % 2 * 8 + rows % _BAND // 2
        part = part // PER_TILE * (PER_TILE * _BAND) + part % PER_TILE
    starts *= PER_TILE * WORDS
    columns = part * WORDS + tl.arange(0, WORDS)
    plane = (data + planes[PLANE]).to(tl.pointer_type(tl.uint32))
    words = tl.load(plane + starts[:, None] + columns[None, :])[:, :, None]
    places = tl.arange(0, 16 // BITS).to(tl.uint32)[None, None, :]
    # A byte goes to a half of its own, with its sign above it.
    pairs = _bytes(words, words, 0x9180 + 0x2222 * places) if BITS == 8 else words >> BITS * places
    return tl.reshape(pairs, [rows.shape[0], DEPTH // 2])


@triton.jit
def _looked_up(codes, LAYOUT: tl.constexpr):
    """Return the int8s that a pair of codes selects from the 16 in the layout's table."""
    both = codes | codes >> 8
    early = _bytes(_table_word(LAYOUT, 0), _table_word(LAYOUT, 1), both & 0x707)
    late = _bytes(_table_word(LAYOUT, 2), _table_word(LAYOUT, 3), both & 0x707)
    return _bytes(early, late, both >> 1 & 0x404 | 0x200)


@triton.jit
def _table_word(LAYOUT: tl.constexpr, INDEX: tl.constexpr):
    return tl.full([], LAYOUT.table[INDEX], tl.int32)


@triton.jit
def _product(weight, groups, LAYOUT: tl.constexpr, FIRST: tl.constexpr, END: tl.constexpr):
    """Return the product of the factors from FIRST to END at the inputs `groups`."""
    data, planes, rows, inputs = weight
    padded = tl.cdiv(inputs, _PADDING) * _PADDING
    product = tl.full([rows.shape[0], groups.shape[0]], 1.0, tl.float32)
    for factor in tl.static_range(FIRST, END):
        starts = rows // _BAND * tl.cdiv(padded, LAYOUT.spans[factor]) * _BAND + rows % _BAND
        spans = (groups.to(tl.uint32) // LAYOUT.spans[factor]).to(tl.int32)
        plane = data + planes[2 + factor]
        product *= _numbers(
            plane, starts, spans, tl.constexpr(LAYOUT.numbers[factor]), LAYOUT.number_bits[factor]
        )
    return product


@triton.jit
def _numbers(plane, starts, spans, NUMBER: tl.constexpr, BITS: tl.constexpr):
    """Load values `[rows, spans]` of a factor as float32, given each row's first index.

    It loads the whole word around each, since Triton prefetches nothing narrower.
    """
    PER_WORD: tl.constexpr = 32 // BITS
    indices = (starts // PER_WORD)[:, None] + (spans * (_BAND // PER_WORD))[None, :]
    words = tl.load(plane.to(tl.pointer_type(tl.int32)) + indices)
    bits = words >> (starts % PER_WORD * BITS)[:, None]
    if NUMBER == "e4m3":  # sm_80 has no FP8 instructions.
        bits = (bits & 128) << 8 | (bits & 127) << 7
        numbers = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif NUMBER == "e8m0":
        numbers = tl.maximum((bits & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif NUMBER == "int8":  # The bits of 2^23 + 128 + the value, which beats a conversion.
        numbers = (bits & 255 ^ 0x4B000080).to(tl.float32, bitcast=True) - 8388736.0
    elif NUMBER == "float16":
        numbers = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        numbers = (bits << 32 - BITS).to(tl.float32, bitcast=True)
    return numbers


@triton.jit
def _pair(BITS: tl.constexpr):
    return tl.full([], BITS * _BOTH, tl.uint32)


@triton.jit
def _twice(numbers, DTYPE: tl.constexpr):
    """Round each number to `DTYPE`, and return a pair of it."""
    NAME: tl.constexpr = "cvt.rn.f16x2.f32" if DTYPE.is_fp16() else "cvt.rn.bf16x2.f32"
    return tl.inline_asm_elementwise(NAME + " $0, $1, $1;", "=r,f", [numbers], tl.uint32, True, 1)


@triton.jit
def _halves(pairs, DTYPE: tl.constexpr):
    """Turn `[rows, n]` pairs into `[rows, 2 * n]` numbers."""
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@triton.jit
def _fma(a, b, c, DTYPE: tl.constexpr):
    """a * b + c in each half of the pairs."""
    NAME: tl.constexpr = "fma.rn.f16x2" if DTYPE.is_fp16() else "fma.rn.bf16x2"
    return tl.inline_asm_elementwise(
        NAME + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1
    )


@triton.jit
def _masked_or(pairs, MASK: tl.constexpr, others):
    """(pairs & MASK) | others. Given two constants, the compiler would take two instructions."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xEA;",
        "=r,r,r,r",
        [pairs, _pair(MASK), others],
        tl.uint32,
        True,
        1,
    )


@triton.jit
def _bytes(low, high, selectors):
    """Pick four of the eight bytes, one by each nibble. A nibble's top bit asks for the sign."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.uint32, True, 1
    )


@triton.jit(do_not_specialize=["tokens", "count", "first_row"])
def widen_rows(
    tokens,  # the rows to take, or None for all
    count,
    data,
    planes,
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
    """Write out those of the rows that lie in one block, with each weight rounded only once."""
    indices, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * _PADDING
    rows = indices if tokens is None else tl.load(tokens + indices, indices < count, -1)
    rows -= first_row
    inside = (indices < count) & (rows >= 0) & (rows < outputs)
    weight = (data, planes, tl.where(inside, rows, 0), inputs)
    DTYPE: tl.constexpr = out.dtype.element_ty
    columns = first + tl.arange(0, _PADDING)
    used = columns < inputs
    if LAYOUT.kind == "plain":
        tile = weight_tile(weight, first, used, LAYOUT, _PADDING, DTYPE).to(tl.float32)
    else:
        tile = _float_tile(weight, first, LAYOUT, _PADDING) * row_scales(weight, LAYOUT)
    if order is not None:
        columns = tl.load(order + columns, used, 0)
    out += indices.to(tl.int64)[:, None] * out_stride + columns[None, :]
    tl.store(out, (tile * scale).to(DTYPE), inside[:, None] & used[None, :])


@triton.jit(do_not_specialize=["picks_per_row"])
def reorder(
    x,
    x_stride,
    picks_per_row,
    experts,
    order,
    order_stride,
    inputs,
    out,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr = False,
):
    """Permute each row of inputs to its matrix's act-order. `experts` may be None."""
    await_inputs(OVERLAP)
    pick, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    if experts is not None:
        order += tl.load(experts + pick).to(tl.int64) * order_stride
    used = columns < inputs
    sources = pick // picks_per_row * x_stride + tl.load(order + columns, used, 0)
    tl.store(out + pick * inputs + columns, tl.load(x + sources, used), used)
