"""Decodes each of GGUF's block types into codes and scales.

Each decoder takes bytes as `[rows, blocks, block bytes]`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, IQ4_NL
from torch import Tensor

from .....kernels.quantised import E2M1_DOUBLED, INT8, Codes, Factor, Table, counting

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The bits per weight of the types that are much larger in the back ends' layouts than in the file.
# Those layouts have a code for each weight, where the IQ types have one for four or eight.
LOADED_BITS = {
    "Q2_K": 3.125,
    "IQ2_XXS": 3.375,
    "IQ2_XS": 3.625,
    "IQ2_S": 3.625,
    "IQ3_XXS": 4.375,
    "IQ3_S": 4.3125,
}

# For each byte, an integer whose eight bytes are its bits.
_SPREAD_BITS = (torch.arange(256)[:, None] >> torch.arange(8) & 1).byte().view(torch.int64)[:, 0]


def decode(kind: str, rows: Tensor) -> Codes:
    """Decode `rows`, which is `[rows, bytes]`, of the block type `kind`."""
    block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind]][1]
    return _DECODERS[kind](rows.unflatten(1, (-1, block_bytes)))


def _float16_factor(blocks: Tensor, offset: int, group_size: int) -> Factor:
    """Return the float16 at `offset` in each block, as a factor for `group_size` weights."""
    return Factor(
        blocks[..., offset : offset + 2].contiguous().view(torch.float16).flatten(1), group_size
    )


def _int8_factor(values: Tensor, group_size: int, among: range | None = None) -> Factor:
    return Factor(values.flatten(1).contiguous().view(torch.int8), group_size, among=among)


def _bit_fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpack bytes into fields of `bits` bits.

    Each `run` bytes give the lowest field of all of them first, then the next field of all, and so
    on.
    """
    runs = data.unflatten(-1, (-1, run))
    mask = (1 << bits) - 1
    fields = [(runs >> shift) & mask for shift in range(0, 8, bits)]
    return torch.stack(fields, -2).flatten(-3)


def _q4_or_q5(bits: int, has_minimum: bool, blocks: Tensor) -> Codes:
    """Decode Q4_0, Q4_1, Q5_0 or Q5_1, whose blocks have 32 weights."""
    codes = _bit_fields(blocks[..., -16:], 4, 16)
    scales = (_float16_factor(blocks, 0, 32),)
    if bits == 5:
        codes |= _bit_fields(blocks[..., -20:-16], 1, 1) << 4
    if not has_minimum:
        return Codes(codes.flatten(1), counting(bits, 2 ** (bits - 1)), scales)
    offsets = (Factor(-_float16_factor(blocks, 2, 32).values, 32),)
    return Codes(codes.flatten(1), counting(bits), scales, offsets)


def _q8_0(blocks: Tensor) -> Codes:
    return Codes(blocks[..., 2:].flatten(1), INT8, (_float16_factor(blocks, 0, 32),))


def _q2_k(blocks: Tensor) -> Codes:
    scales, minimums = (
        replace(_int8_factor(half, 16), nibbles=True)
        for half in (blocks[..., :16] & 15, blocks[..., :16] >> 4)
    )
    return Codes(
        _bit_fields(blocks[..., 16:80], 2, 32).flatten(1),
        counting(2),
        (scales, _float16_factor(blocks, 80, 256)),
        (minimums, _float16_factor(blocks, 82, 256)),
    )


def _q3_k(blocks: Tensor) -> Codes:
    codes = _bit_fields(blocks[..., 32:96], 2, 32) | _bit_fields(blocks[..., :32], 1, 32) << 2
    scales = _bit_fields(blocks[..., 96:104], 4, 8) | _bit_fields(blocks[..., 104:108], 2, 4) << 4
    factors = _int8_factor(scales - 32, 16, range(-32, 32)), _float16_factor(blocks, 108, 256)
    return Codes(codes.flatten(1), counting(3, 4), factors)


def _q4_or_q5_k(bits: int, blocks: Tensor) -> Codes:
    codes = _bit_fields(blocks[..., -128:], 4, 32)
    if bits == 5:
        codes |= _bit_fields(blocks[..., 16:48], 1, 32) << 4
    # A block has eight 6-bit scales and eight minimums. The last four of each take their two high
    # bits from the bytes of the first four.
    scales, minimums, last = blocks[..., 4:16].chunk(3, -1)
    scales = torch.cat([scales & 63, (last & 15) | (scales >> 6 << 4)], -1)
    minimums = torch.cat([minimums & 63, (last >> 4) | (minimums >> 6 << 4)], -1)
    return Codes(
        codes.flatten(1),
        counting(bits),
        (_int8_factor(scales, 32), _float16_factor(blocks, 0, 256)),
        (_int8_factor(minimums, 32), _float16_factor(blocks, 2, 256)),
    )


def _q6_k(blocks: Tensor) -> Codes:
    codes = _bit_fields(blocks[..., :128], 4, 64) | _bit_fields(blocks[..., 128:192], 2, 32) << 4
    scales = _int8_factor(blocks[..., 192:208], 16), _float16_factor(blocks, 208, 256)
    return Codes(codes.flatten(1), counting(6, 32), scales)


def _iq4_nl(blocks: Tensor) -> Codes:
    return Codes(
        _bit_fields(blocks[..., 2:], 4, 16).flatten(1),
        IQ4_NL.kvalues,
        (_float16_factor(blocks, 0, 32),),
    )


def _iq4_xs(blocks: Tensor) -> Codes:
    scales = _bit_fields(blocks[..., 4:8], 4, 1) | _bit_fields(blocks[..., 2:4], 2, 1) << 4
    factors = _int8_factor(scales - 32, 32), _float16_factor(blocks, 0, 256)
    return Codes(_bit_fields(blocks[..., 8:], 4, 16).flatten(1), IQ4_NL.kvalues, factors)


@cache
def _grid(kind: Any) -> tuple[Tensor, Table]:
    """Return the codes of each point in the grid of one of `gguf`'s types, and their table.

    A code is twice the index of its magnitude, plus 1 if it is negative. A point's four or eight
    codes are the bytes of one integer, so that they are looked up together.
    """
    kind.init_grid()
    codes = 2 * np.searchsorted(kind.grid_map, kind.grid[0, 0]).astype(np.uint8)
    table = tuple(sign * magnitude for magnitude in kind.grid_map for sign in (1, -1))
    return torch.from_numpy(codes.view(f"i{codes.shape[1]}")[:, 0]), table


def _from_grid(
    kind: Any, blocks: Tensor, points: Tensor, signs: Tensor, scales: Tensor, unit: float
) -> Codes:
    """Decode blocks whose weights are points of a grid, with a byte of signs for each eight.

    A weight's scale is the block's float16, times `unit`, times one more than twice its `scales`.
    """
    grid, table = _grid(kind)
    codes = grid[points.flatten(1).int()].view(torch.uint8)
    codes |= _SPREAD_BITS[signs.flatten(1).int()].view(torch.uint8)
    coarse = _float16_factor(blocks, 0, 256)
    if unit != 1:  # in float16 the product could underflow
        coarse = Factor(coarse.values.float() * unit, 256)
    fine = _int8_factor(2 * scales + 1, 256 // scales.shape[-1], range(1, 32, 2))
    return Codes(codes, table, (fine, coarse))


def _with_parity(seven_signs: Tensor) -> Tensor:
    """Add the eighth sign, which makes the number of negative weights even."""
    return torch.tensor([*IQ2_XXS.ksigns])[seven_signs]


def _signs_and_scales(data: Tensor) -> tuple[Tensor, Tensor]:
    """Split 32-bit words, each of which has four fields of seven signs and then a scale."""
    # The copy aligns the words, which `contiguous` would not do for a single block.
    words = data.clone(memory_format=torch.contiguous_format).view(torch.int32).flatten(2)
    signs = words[..., None] >> torch.arange(0, 28, 7) & 127
    return _with_parity(signs), (words >> 28 & 15).byte()


def _iq2_xxs(blocks: Tensor) -> Codes:
    points, words = blocks[..., 2:].unflatten(-1, (-1, 8)).chunk(2, -1)
    return _from_grid(IQ2_XXS, blocks, points, *_signs_and_scales(words), unit=1 / 8)


def _iq2_xs(blocks: Tensor) -> Codes:
    words = blocks[..., 2:66].contiguous().view(torch.int16).int()
    signs = _with_parity(words >> 9 & 127)
    scales = _bit_fields(blocks[..., 66:], 4, 1)
    return _from_grid(IQ2_XS, blocks, words & 511, signs, scales, unit=1 / 8)


def _iq2_s(blocks: Tensor) -> Codes:
    points = blocks[..., 2:34] | _bit_fields(blocks[..., 66:74], 2, 1).int() << 8
    scales = _bit_fields(blocks[..., 74:], 4, 1)
    return _from_grid(IQ2_S, blocks, points, blocks[..., 34:66], scales, unit=1 / 8)


def _iq3_xxs(blocks: Tensor) -> Codes:
    signs, scales = _signs_and_scales(blocks[..., 66:])
    return _from_grid(IQ3_XXS, blocks, blocks[..., 2:66], signs, scales, unit=1 / 4)


def _iq3_s(blocks: Tensor) -> Codes:
    points = blocks[..., 2:66] | _bit_fields(blocks[..., 66:74], 1, 1).int() << 8
    scales = _bit_fields(blocks[..., 106:], 4, 1)
    return _from_grid(IQ3_S, blocks, points, blocks[..., 74:106], scales, unit=1)


def _mxfp4(blocks: Tensor) -> Codes:
    codes = _bit_fields(blocks[..., 1:], 4, 16).flatten(1)
    powers = Factor(blocks[..., 0].contiguous().view(torch.float8_e8m0fnu), 32)
    # The table holds each value doubled, so that all are integers.
    halved = Factor(torch.full((len(codes), 1), 0.5), codes.shape[1])
    return Codes(codes, E2M1_DOUBLED, (powers, halved))


_DECODERS: dict[str, Callable[[Tensor], Codes]] = {
    "Q4_0": partial(_q4_or_q5, 4, False),
    "Q4_1": partial(_q4_or_q5, 4, True),
    "Q5_0": partial(_q4_or_q5, 5, False),
    "Q5_1": partial(_q4_or_q5, 5, True),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_or_q5_k, 4),
    "Q5_K": partial(_q4_or_q5_k, 5),
    "Q6_K": _q6_k,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
