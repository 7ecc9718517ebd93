"""Random quantised weights, shaped like each family of formats."""

import torch

from prefixserve.kernels.quantised import (
    E2M1_DOUBLED,
    E4M3,
    INT8,
    Codes,
    Factor,
    Quantised,
    counting,
)

ROW = 1 << 20
HALF, BYTE, FLOAT = torch.float16, torch.int8, torch.float32
NIBBLE = "nibble"
UNEVEN = (-127, -99, -80, -61, -47, -33, -20, -9, 1, 11, 23, 37, 55, 71, 90, 117)
# A table, the factors of its scales, and those of its offsets
SHAPES = {
    "q4_0": (counting(4, 8), [(HALF, 32)], []),
    "q5_0": (counting(5, 16), [(HALF, 32)], []),
    "q5_1": (counting(5), [(HALF, 32)], [(HALF, 32)]),
    "q8_0": (INT8, [(HALF, 32)], []),
    "q2_k": (counting(2), [(NIBBLE, 16), (HALF, 256)], [(NIBBLE, 16), (HALF, 256)]),
    "q3_k": (counting(3, 4), [(BYTE, 16), (HALF, 256)], []),
    "iq2_xxs": (UNEVEN[1::2][:6], [(BYTE, 32), (FLOAT, 256)], []),
    "q4_k": (counting(4), [(BYTE, 32), (HALF, 256)], [(BYTE, 32), (HALF, 256)]),
    "q6_k": (counting(6, 32), [(BYTE, 16), (HALF, 256)], []),
    "iq4_xs": (UNEVEN, [(BYTE, 32), (HALF, 256)], []),
    "mxfp4": (E2M1_DOUBLED, [(torch.float8_e8m0fnu, 32), (FLOAT, ROW)], []),
    "nvfp4": (E2M1_DOUBLED, [(torch.float8_e4m3fn, 16), (FLOAT, ROW)], []),
    "gptq": (counting(4), [(torch.bfloat16, 96)], [(BYTE, 96), (torch.bfloat16, 96)]),
    "gptq8": (counting(8, 128), [(HALF, 128)], [(BYTE, 128), (HALF, 128)]),
    "w8a8": (INT8, [(FLOAT, ROW)], []),
    "fp8": (E4M3, [(FLOAT, 128)], []),
    "fp8_by_row": (E4M3, [(torch.bfloat16, ROW)], []),
    "awq": (counting(4, 8), [(HALF, 128)], [(BYTE, 128), (HALF, 128)]),
}


def random_quantised(shape, outputs, inputs, generator=None, activations=None):
    """Those named gptq have their inputs in another order.

    With `activations`, a scheme for FP8 inputs, each 128 outputs share any block scales.
    """
    table, scales, offsets = SHAPES[shape]
    codes = torch.randint(len(table), (outputs, inputs), dtype=torch.uint8, generator=generator)
    if table == E4M3:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    order = torch.randperm(inputs, generator=generator) if "gptq" in shape else None

    def factor(dtype, span):
        if dtype == NIBBLE:
            size = (outputs, -(-inputs // span))
            return Factor(torch.randint(16, size, dtype=BYTE, generator=generator), span, True)
        size = {BYTE: 60, torch.float8_e8m0fnu: 4, torch.float8_e4m3fn: 9}.get(dtype, 0.01)
        values = (torch.rand(outputs, -(-inputs // span), generator=generator) * 2 - 1) * size
        if activations and span < inputs:
            values = values[torch.arange(outputs) // 128]
        return Factor((values.abs() if dtype == torch.float8_e8m0fnu else values).to(dtype), span)

    factors = [[factor(*each) for each in product] for product in (scales, offsets)]

    def read(rows):
        cut = (
            tuple(Factor(f.values[rows], f.span, f.nibbles) for f in product) for product in factors
        )
        return Codes(codes[rows], table, *cut, order, activations)

    return Quantised.of(read, outputs, inputs)
