"""Packs quantised weights into device memory, in the layouts that `dequantise.py` reads.

A matrix is one run of bytes, cut into parts of one layout each. A part is a row of planes:

    low bits [rows, inputs]    high bits [rows, inputs]    each factor [spans, rows]    order

Codes fill each byte from its lowest bit. A part that is not quantised has only the first plane.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...linear import Matrix
from ...quantised import E2M1_DOUBLED, E4M3, Codes, Part, Quantised, Table

DEPTH = 128  # a row is padded to a multiple of this many inputs, which no matmul's step exceeds
_ROWS = 16  # rows are padded to a multiple of this, so that every plane is aligned
_WHOLE_ROW = 1 << 30
_NUMBERS = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}


class Layout(NamedTuple):
    """A part's format. Triton compiles a matmul for each distinct value."""

    kind: str = "plain"  # or a code is an "integer", an "e4m3", an "e2m1" or an index in a "table"
    low_bits: int = 0
    high_bits: int = 0
    table: tuple[int, ...] = ()  # for integers, code 0's value; for a table, 16 int8s in 4 words
    group: int = DEPTH  # inputs over which no factor changes
    scales: int = 0  # how many of the factors come before the offsets
    numbers: tuple[str, ...] = ()  # each factor's type
    number_bits: tuple[int, ...] = ()
    spans: tuple[int, ...] = ()  # each factor's `span`


class Block(NamedTuple):
    """Where one part lies, among the matrix's outputs and in its bytes."""

    layout: Layout
    first: int  # its first output
    outputs: int
    rows: int  # its outputs, with padding
    planes: tuple[int, ...]  # where each begins in `Matrix.data`
    order: int | None = None  # where its act-order permutation begins, if it has one


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    """A matrix with quantised parts, whose `data` is bytes."""

    blocks: tuple[Block, ...]


def blocks_of(matrix: Matrix) -> tuple[Block, ...]:
    """Return a matrix's blocks. A matrix that is not quantised has one plain block."""
    if isinstance(matrix, PackedMatrix):
        return matrix.blocks
    return (Block(Layout(), 0, matrix.outputs, matrix.outputs, (0,)),)


def pack(
    weight: Quantised, bias: Tensor | None, dtype: torch.dtype, device: torch.device
) -> PackedMatrix:
    """Read `weight` a few rows at a time, and pack it into one allocation on `device`."""
    inputs = weight.inputs
    runs = list(_runs(weight.parts))
    blocks = []
    first = 0  # the next block's first output
    end = 0  # the bytes laid out so far
    for run in runs:
        sample = run[0].sample
        outputs = sum(len(part.rows) for part in run)
        rows = outputs + -outputs % _ROWS
        order = None
        *planes, end = accumulate(
            (plane.nbytes * rows for plane in _planes(sample, dtype)), initial=end
        )
        if isinstance(sample, Codes) and sample.order is not None:
            order = end
            end += 4 * (inputs + -inputs % 4)
        blocks.append(Block(_layout(sample), first, outputs, rows, tuple(planes), order))
        first += outputs

    data = torch.zeros(end, dtype=torch.uint8, device=device)
    for block, run in zip(blocks, runs, strict=True):
        _fill(data, block, run, inputs, dtype)
    return PackedMatrix(data, bias, len(weight), inputs, tuple(blocks))


def _fill(data: Tensor, block: Block, run: list[Part], inputs: int, dtype: torch.dtype) -> None:
    """Write the planes and any input order of a run of parts to their block."""
    row = 0
    for piece in (piece for part in run for _, piece in part.pieces(inputs)):
        for at, plane in enumerate(_planes(piece, dtype)):
            count, width = plane.shape
            space = data[block.planes[at] :][: block.rows * width * plane.itemsize].view(
                plane.dtype
            )
            # The two planes of codes are stored by row, and the factors transposed.
            space = space.view(block.rows, width) if at < 2 else space.view(width, block.rows).T
            space[row : row + count].copy_(plane)
        row += count
    if (order := _order(run[0])) is not None:
        data[block.order :].view(torch.int32)[:inputs].copy_(order)


def _runs(parts: tuple[Part, ...]) -> Iterator[list[Part]]:
    """Group neighbouring parts of one layout and input order, which one launch can multiply."""
    run = [parts[0]]
    for part in parts[1:]:
        ours, theirs = _order(part), _order(run[0])
        alike = ours is theirs if ours is None or theirs is None else torch.equal(ours, theirs)
        if not alike or _layout(part.sample) != _layout(run[0].sample):
            yield run
            run = []
        run.append(part)
    yield run


def _order(part: Part) -> Tensor | None:
    return part.sample.order if isinstance(part.sample, Codes) else None


def _layout(sample: Codes | Tensor) -> Layout:
    if not isinstance(sample, Codes):
        return Layout()
    factors = (*sample.scales, *sample.offsets)
    inputs = sample.codes.shape[1]
    spans = tuple(_WHOLE_ROW if factor.span >= inputs else factor.span for factor in factors)
    return _coding(sample.table)[0]._replace(
        group=math.gcd(DEPTH, *spans),
        scales=len(sample.scales),
        numbers=tuple(_NUMBERS.get(f.values.dtype, str(f.values.dtype)[6:]) for f in factors),
        number_bits=tuple(8 * factor.values.itemsize for factor in factors),
        spans=spans,
    )


@cache
def _coding(table: Table) -> tuple[Layout, Tensor | None]:
    """Return the narrowest layout for a table, and what to store for each code if not itself."""
    values = torch.tensor(table)
    if table == E4M3:
        return Layout("e4m3", 8), torch.arange(256).mul(values != 0).byte()  # without NaN
    if table == E2M1_DOUBLED:
        return Layout("e2m1", 4), None
    if not torch.equal(values, values.to(torch.int8)):
        raise ValueError(
            f"no CUDA kernel takes {len(table)} values from {min(table)} to {max(table)}; use FP8 "
            "or int8 values"
        )
    stored = (values - min(table)).byte()
    if len(table) <= 16 <= stored.max():
        words = torch.tensor((*table, *[0] * 16)[:16], dtype=torch.int8).view(torch.int32)
        low, high = (2, 1) if len(table) <= 8 else (4, 0)
        return Layout("table", low, high, table=tuple(words.tolist())), None
    bits = int(stored.max()).bit_length()
    low = 2 if bits <= 3 else 4 if bits <= 6 else 8
    high = max(0, bits - low)
    same = torch.equal(stored, torch.arange(len(table)))
    return Layout("integer", low, high, (int(min(table)),)), None if same else stored


def _planes(piece: Codes | Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Return the planes of some rows, each as `[rows, its own width]`."""
    if not isinstance(piece, Codes):
        return [piece.to(dtype)]
    layout, stored = _coding(piece.table)
    codes = piece.codes if stored is None else stored[piece.codes.int()]
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % DEPTH))
    low = _squeezed(codes & (1 << layout.low_bits) - 1, layout.low_bits)
    high = (
        _squeezed(codes >> layout.low_bits, layout.high_bits) if layout.high_bits else codes[:, :0]
    )
    factors = (factor.values for factor in (*piece.scales, *piece.offsets))
    return [low, high, *(f.view(torch.uint8) if f.dtype in _NUMBERS else f for f in factors)]


def _squeezed(fields: Tensor, bits: int) -> Tensor:
    """Pack fields of `bits` bits into bytes, starting from each byte's lowest bit."""
    while bits < 8:
        fields = fields[:, ::2] | fields[:, 1::2] << bits
        bits *= 2
    return fields
