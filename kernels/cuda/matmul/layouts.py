"""Packs quantised weights into device memory, for `dequantise.py` and `codes.cuh`.

A matrix is one run of bytes, cut into parts of one layout each. A part is a row of planes:

    low bits [rows, inputs]    high bits [rows, inputs]    each factor [bands, spans, 16]    order

A band is 16 rows. Codes of 8 bits lie in the inputs' order. Narrower fields fill 32-bit words, with
the even inputs in the lower half and the odd ones in the upper. One shift and one mask then put two
neighbours in the halves of a register, where one instruction widens both.

The codes of a band lie together, in tiles of 128 inputs, so that a warp reads one range of memory.
A tile has the even rows and then the odd ones. Only FP8 codes lie row by row, as cuBLAS takes them.

A part that is not quantised has only the first plane.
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
from ...quantised import (
    E2M1_DOUBLED,
    E4M3,
    INT8,
    Codes,
    Factor,
    Fp8Activations,
    Part,
    Quantised,
    Table,
    counting,
)

DEPTH = 128  # a row is padded to a multiple of this many inputs, which no matmul's step exceeds
BAND = 16  # rows are padded to a multiple of this, which is the height of a tensor core's tile
WHOLE_ROW = 1 << 30
FP8_BLOCK = 128  # the side of a block of weights that share a scale, as FP8 tensor cores take it
_NUMBERS = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}
_DTYPES = {name: dtype for dtype, name in _NUMBERS.items()}


class Layout(NamedTuple):
    """A part's format. Triton compiles a matmul for each distinct value."""

    # A code is an "integer" of up to 6 bits, an "int8", an "e4m3", an "e2m1" or a "table"'s index.
    kind: str = "plain"
    low_bits: int = 0
    high_bits: int = 0
    table: tuple[int, ...] = ()  # for integers, code 0's value; for a table, 16 int8s in 4 words
    centre: int = (
        0  # taken off each value and added to the offset, so that less is lost to rounding
    )
    group: int = DEPTH  # inputs over which no factor changes
    scales: int = 0  # how many of the factors come before the offsets
    group_scales: int = 0  # how many of those apply to weights; the others apply to a row's sum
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
    activations: Fp8Activations | None = None  # set if it may be multiplied in FP8
    # Where a float32 copy of its scales begins, if cuBLAS can take them: one for each row, or one
    # for each square of FP8_BLOCK rows and inputs.
    library_scales: int | None = None

    @property
    def placement(self) -> tuple[object, ...]:
        """What must be equal for one launch to read the blocks of several matrices."""
        return self.layout, self.first, self.outputs, self.planes, self.order

    def rows_as(self, dtype: torch.dtype, data: Tensor, inputs: int) -> Tensor:
        """Return a view `[outputs, inputs]` of a block that is not quantised, or that is FP8."""
        if data.dtype == dtype:
            return data
        plane = data[self.planes[0] :][: self.outputs * inputs * dtype.itemsize]
        return plane.view(dtype).view(self.outputs, inputs)

    def library_shape(self, inputs: int) -> tuple[int, int]:
        """Return the shape of the scales at `library_scales`."""
        if self.layout.group_scales:
            return -(-self.outputs // FP8_BLOCK), inputs // FP8_BLOCK
        return self.outputs, 1

    def scales_for_library(self, data: Tensor, inputs: int) -> Tensor:
        """Return a view of the scales at `library_scales`."""
        shape = self.library_shape(inputs)
        return data[self.library_scales :][: 4 * math.prod(shape)].view(torch.float32).view(shape)

    def factor(self, data: Tensor, index: int, inputs: int) -> Tensor:
        """Return a view `[bands, spans, BAND]` of one factor in a matrix's bytes."""
        number = self.layout.numbers[index]
        dtype = _DTYPES.get(number) or getattr(torch, number)
        spans = _span_count(inputs, self.layout.spans[index])
        plane = data[self.planes[2 + index] :][: self.rows * spans * dtype.itemsize]
        return plane.view(dtype).view(-1, spans, BAND)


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
        rows = outputs + -outputs % BAND
        order = None
        *planes, end = accumulate(
            (plane.nbytes * rows for plane in _planes(sample, dtype)), initial=end
        )
        if isinstance(sample, Codes) and sample.order is not None:
            order = end
            end += 4 * (inputs + -inputs % 4)
        block = Block(_layout(sample), first, outputs, rows, tuple(planes), order)
        if activations := _fp8_activations(block.layout, run, inputs):
            block = block._replace(activations=activations, library_scales=end)
            count = math.prod(block.library_shape(inputs))
            end += 4 * (count + -count % 4)
        blocks.append(block)
        first += outputs

    data = torch.zeros(end, dtype=torch.uint8, device=device)
    for block, run in zip(blocks, runs, strict=True):
        _fill(data, block, run, inputs, dtype)
    described = (_with_library_scales(data, block, inputs) for block in blocks)
    return PackedMatrix(data, bias, len(weight), inputs, tuple(described))


def unpacked(data: Tensor, block: Block, inputs: int, rows: Tensor) -> Tensor:
    """Read some rows of a block back as float32 weights on the host, with none of the kernels.

    Their columns stay in the block's act-order.
    """
    layout = block.layout
    rows = rows.to(data.device)
    padded = inputs + -inputs % DEPTH

    def fields(plane: int, bits: int) -> Tensor:
        space = data[block.planes[plane] :][: block.rows * padded * bits // 8]
        picked = _by_row(space, block, inputs)[rows // BAND, rows % BAND // 2, rows % 2]
        return _spread(picked.flatten(1).cpu(), bits)[:, :inputs]

    codes = fields(0, layout.low_bits)
    if layout.high_bits:
        codes |= fields(1, layout.high_bits) << layout.low_bits
    factors = []
    for index, span in enumerate(layout.spans):
        values = block.factor(data, index, inputs).transpose(1, 2)
        # Indexing goes through bytes, since torch cannot index every FP8 type.
        picked = values.unsqueeze(3).view(torch.uint8)[rows // BAND, rows % BAND]
        factors.append(Factor(picked.cpu().view(values.dtype).squeeze(2), min(span, inputs)))
    scales, offsets = tuple(factors[: layout.scales]), tuple(factors[layout.scales :])
    return Codes(codes, _table(layout), scales, offsets).dequantised()


def _fp8_activations(layout: Layout, run: list[Part], inputs: int) -> Fp8Activations | None:
    """Return the checkpoint's scheme for activations, if FP8 matmuls can take these parts."""
    schemes = [part.sample.activations for part in run if isinstance(part.sample, Codes)]
    fits = layout.kind == "e4m3" and layout.spans in ((WHOLE_ROW,), (FP8_BLOCK,))
    if not (fits and inputs % DEPTH == 0 and all(schemes)):
        return None
    # Parts that multiply the same inputs take the largest of their scales, which clips least.
    static = [scheme.static_scale for scheme in schemes if scheme and scheme.static_scale]
    is_static = len(static) == len(run) and not layout.group_scales
    return Fp8Activations(max(static) if is_static else None)


def _with_library_scales(data: Tensor, block: Block, inputs: int) -> Block:
    """Fill in a block's `library_scales`, or return it without them if they make no squares."""
    if block.library_scales is None:
        return block
    scales = block.factor(data, 0, inputs).float().transpose(1, 2).flatten(0, 1)[: block.outputs]
    height = FP8_BLOCK if block.layout.group_scales else 1
    firsts = block.scales_for_library(data, inputs).copy_(scales[::height])
    square = torch.equal(scales, firsts.repeat_interleave(height, 0)[: block.outputs])
    return block if square else block._replace(library_scales=None)


def _span_count(inputs: int, span: int) -> int:
    """Return how many values a factor has in a row, with its padding."""
    return -(-(inputs + -inputs % DEPTH) // span)


def _by_row(space: Tensor, block: Block, inputs: int) -> Tensor:
    """Return a view `[bands, pairs of rows, 2, tiles, values]` of a plane of codes."""
    bands = block.rows // BAND
    if block.layout.kind in ("plain", "e4m3"):
        return space.view(bands, BAND // 2, 2, 1, -1)
    return space.view(bands, -(-inputs // DEPTH), 2, BAND // 2, -1).permute(0, 3, 2, 1, 4)


def _fill(data: Tensor, block: Block, run: list[Part], inputs: int, dtype: torch.dtype) -> None:
    """Write the planes and any input order of a run of parts to their block."""
    row = 0
    for piece in (piece for part in run for _, piece in part.pieces(inputs)):
        for at, plane in enumerate(_planes(piece, dtype)):
            count, width = plane.shape
            space = data[block.planes[at] :][: block.rows * width * plane.itemsize].view(
                plane.dtype
            )
            rows, values = torch.arange(row, row + count, device=data.device), plane.to(data.device)
            if at >= 2:
                space.view(-1, width, BAND)[rows // BAND, :, rows % BAND] = values
            elif width:
                target = _by_row(space, block, inputs)
                values = values.reshape(count, *target.shape[3:])
                target[rows // BAND, rows % BAND // 2, rows % 2] = values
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
    spans = tuple(_span(factor, inputs) for factor in factors)
    row_scales = 0 if sample.offsets else spans.count(WHOLE_ROW)
    layout = _coding(sample.table)[0]
    centred = layout.kind == "integer" and bool(sample.offsets)
    return layout._replace(
        centre=int(min(sample.table) + max(sample.table) + 1) // 2 if centred else 0,
        group=math.gcd(DEPTH, *spans),
        scales=len(sample.scales),
        group_scales=len(sample.scales) - row_scales,
        numbers=tuple(_NUMBERS.get(f.values.dtype, str(f.values.dtype)[6:]) for f in factors),
        number_bits=tuple(8 * factor.values.itemsize for factor in factors),
        spans=spans,
    )


def _span(factor: Factor, inputs: int) -> int:
    return WHOLE_ROW if factor.span >= inputs else factor.span


def _table(layout: Layout) -> Table:
    """Return what each stored code stands for, which undoes `_coding`."""
    if layout.kind == "integer":
        return counting(layout.low_bits + layout.high_bits, -layout.table[0])
    if layout.kind == "table":
        return tuple(torch.tensor(layout.table, dtype=torch.int32).view(torch.int8).tolist())
    return {"int8": INT8, "e4m3": E4M3, "e2m1": E2M1_DOUBLED}[layout.kind]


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
    if bits > 6:
        return Layout("int8", 8), None if table == INT8 else values.to(torch.int8).view(torch.uint8)
    low = 2 if bits <= 3 else 4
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
    planes = [low, high]
    inputs = piece.codes.shape[1]
    for factor in (*piece.scales, *piece.offsets):
        values = factor.values
        missing = _span_count(inputs, _span(factor, inputs)) - values.shape[1]
        values = values.view(torch.uint8) if values.dtype in _NUMBERS else values
        planes.append(torch.nn.functional.pad(values, (0, missing)))
    return planes


def _squeezed(fields: Tensor, bits: int) -> Tensor:
    """Pack fields of `bits` bits into bytes, in the order that the module's docstring gives."""
    if bits == 8:
        return fields
    fields = fields.unflatten(1, (-1, 16 // bits, 2)).transpose(2, 3).flatten(1)
    while bits < 8:
        fields = fields[:, ::2] | fields[:, 1::2] << bits
        bits *= 2
    return fields


def _spread(packed: Tensor, bits: int) -> Tensor:
    """Undo `_squeezed`."""
    if bits == 8:
        return packed
    fields = packed[..., None] >> torch.arange(0, 8, bits, dtype=torch.uint8) & (1 << bits) - 1
    return fields.view(len(packed), -1, 2, 16 // bits).transpose(2, 3).flatten(1)
