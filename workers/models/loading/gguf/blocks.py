"""Decodes each of GGUF's block types into codes and scales.

Each decoder takes bytes as `[rows, blocks, block bytes]`.
"""

from collections.abc import Callable
from functools import partial

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ4_NL
from torch import Tensor

from .....kernels.quantised import E2M1_DOUBLED, INT8, Codes, Factor, counting

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def decode(kind: str, rows: Tensor) -> Codes:
    """Decode `rows`, which is `[rows, bytes]`, of the block type `kind`."""
    block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind]][1]
    return _DECODERS[kind](rows.unflatten(1, (-1, block_bytes)))


def _float16_factor(blocks: Tensor, offset: int, group_size: int) -> Factor:
    """Return the float16 at `offset` in each block, as a factor for `group_size` weights."""
    return Factor(
        blocks[..., offset : offset + 2].contiguous().view(torch.float16).flatten(1), group_size
    )


def _int8_factor(values: Tensor, group_size: int) -> Factor:
    return Factor(values.flatten(1).contiguous().view(torch.int8), group_size)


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
    "Q4_K": partial(_q4_or_q5_k, 4),
    "Q5_K": partial(_q4_or_q5_k, 5),
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
