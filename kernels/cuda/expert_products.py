"""The experts' matrix products, all in one launch.

A program takes one tile of picks that share an expert, and one band of that expert's outputs.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _weights(matrix, rows, columns, inputs, inside):
    """A block of one expert's matrix, transposed. Nothing else knows how a weight is stored."""
    return tl.load(matrix + rows[None, :] * inputs + columns[:, None], inside, 0.0)


@triton.jit
def _activated(x, KIND: tl.constexpr):
    if KIND == "relu2":
        return tl.maximum(x, 0.0) * x
    if KIND == "gelu":
        return 0.5 * x * (1 + tl.erf(x * 0.70710678))
    if KIND == "gelu_tanh":
        return x / (1 + tl.exp(-1.59576912 * (x + 0.044715 * x * x * x)))
    tl.static_assert(KIND == "silu")
    return x / (1 + tl.exp(-x))


@triton.jit
def multiply_experts(
    x,
    x_stride,
    picks_per_row,
    matrices,
    biases,
    inputs,
    outputs,
    order,
    tiles,
    out,
    alpha,
    limit,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """out[pick] = KIND(x[pick // picks_per_row] @ its expert's matrix.T), times any second half."""
    # Neighbouring programs take one tile's bands, so that they share its rows in the L2 cache.
    bands = tl.cdiv(outputs, COLUMNS)
    tiles += 3 * (tl.program_id(0) // bands)
    expert, start, end = tl.load(tiles).to(tl.int64), tl.load(tiles + 1), tl.load(tiles + 2)
    if start == end:
        return
    places = start + tl.arange(0, ROWS)
    used = (places < end)[:, None]
    picks = tl.load(order + places, places < end, 0).to(tl.int64)[:, None]
    band = tl.program_id(0) % bands * COLUMNS + tl.arange(0, COLUMNS)
    inside = (band < outputs)[None, :]
    first_row = expert * outputs * (2 if GATED else 1)
    x += picks // picks_per_row * x_stride
    matrix = matrices + first_row * inputs

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    ups = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(tl.cdiv(inputs, DEPTH)):
        columns = step * DEPTH + tl.arange(0, DEPTH)
        values = tl.load(x + columns[None, :], used & (columns < inputs)[None, :], 0.0)
        stored = inside & (columns < inputs)[:, None]
        weights = _weights(matrix, band, columns, inputs, stored)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
        if GATED:
            weights = _weights(matrix, outputs + band, columns, inputs, stored)
            ups = tl.dot(values, weights, ups, input_precision="ieee")
    if biases is not None:
        biases += first_row + band[None, :]
        sums += tl.load(biases, inside, 0.0).to(tl.float32)
        if GATED:
            ups += tl.load(biases + outputs, inside, 0.0).to(tl.float32)

    if KIND == "clipped":
        sums = tl.minimum(sums, limit)
        sums = sums / (1 + tl.exp(-alpha * sums))
        ups = tl.minimum(tl.maximum(ups, -limit), limit) + 1
    elif KIND != "none":
        sums = _activated(sums, KIND)
    if GATED:
        sums *= ups
    tl.store(out + picks * outputs + band[None, :], sums.to(out.dtype.element_ty), used & inside)
