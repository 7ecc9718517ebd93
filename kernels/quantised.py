"""What every quantised format decodes into: weight = scale x table[code] - offset.

A format is a function from row numbers to `Codes`. A back end calls it for a few rows at a time and
packs them in a layout of its own, so no matrix is ever held unpacked.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

Table = tuple[float, ...]

_PIECE_CODES = 1 << 20


def counting(bits: int, zero: int = 0) -> Table:
    """The table of codes that stand for themselves, less `zero`."""
    return tuple(range(-zero, (1 << bits) - zero))


INT8: Table = (*range(128), *range(-128, 0))  # for int8 viewed as uint8
E2M1_DOUBLED: Table = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
E4M3: Table = tuple(  # with 0 for the two codes of NaN
    torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().tolist()
)

# In the order of `Number` in the back ends' sources.
SCALE_DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int8,
    torch.float8_e4m3fn,
    torch.float8_e8m0fnu,
)


@dataclass(frozen=True)
class Factor:
    """One number for each `span` inputs of a row. The last span may be partial."""

    values: Tensor  # [rows, spans] in one of SCALE_DTYPES, as narrow as the file has them
    span: int  # 16, a multiple of 32, or the whole row

    def expanded(self, inputs: int) -> Tensor:
        return self.values.float().repeat_interleave(self.span, 1)[:, :inputs]


@dataclass(frozen=True)
class Codes:
    """Some rows of a matrix. A scale or an offset is the float32 product of one or two factors."""

    codes: Tensor  # [rows, inputs] uint8
    table: Table  # E4M3, or up to 256 integers that fit int8
    scales: tuple[Factor, ...]  # the shorter span first
    offsets: tuple[Factor, ...] = ()
    order: Tensor | None = None  # column k multiplies input order[k]; the same for all rows

    @property
    def bits(self) -> int:
        return (len(self.table) - 1).bit_length()

    def dequantised(self) -> Tensor:
        inputs = self.codes.shape[1]

        def product(factors: tuple[Factor, ...]) -> Tensor:
            first, *others = (factor.expanded(inputs) for factor in factors)
            return first * others[0] if others else first

        weight = torch.tensor(self.table, dtype=torch.float32)[self.codes.int()]
        weight *= product(self.scales)
        if self.offsets:
            weight -= product(self.offsets)
        return weight if self.order is None else weight[:, self.order.argsort()]


@dataclass(frozen=True)
class Part:
    """Consecutive outputs of one format. A part that is not quantised reads as a float tensor."""

    read: Callable[[Tensor], Codes | Tensor]  # takes int64 row numbers
    rows: Tensor

    @cached_property
    def sample(self) -> Codes | Tensor:
        """The first row, which shows the format."""
        return self.read(self.rows[:1])

    def pieces(self, inputs: int, multiple: int = 1) -> Iterator[tuple[int, Codes | Tensor]]:
        """Small runs of rows, each with its place in the part, which is a `multiple`."""
        step = max(1, _PIECE_CODES // inputs // multiple) * multiple
        for start in range(0, len(self.rows), step):
            yield start, self.read(self.rows[start : start + step])


@dataclass(frozen=True)
class Quantised:
    """An `[outputs, inputs]` weight that has not been read yet. `Kernels.pack` takes it."""

    parts: tuple[Part, ...]
    inputs: int

    @classmethod
    def of(cls, read: Callable[[Tensor], Codes | Tensor], outputs: int, inputs: int) -> "Quantised":
        return cls((Part(read, torch.arange(outputs)),), inputs)

    def __len__(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    def __getitem__(self, rows: slice | Tensor) -> "Quantised":
        """A slice of the outputs, or those that a tensor lists, in its order."""
        sizes = torch.tensor([len(part.rows) for part in self.parts])
        owners, counts = torch.repeat_interleave(sizes)[rows].unique_consecutive(return_counts=True)
        runs = torch.cat([part.rows for part in self.parts])[rows].split(counts.tolist())
        reads = (self.parts[owner].read for owner in owners.tolist())
        return Quantised(tuple(map(Part, reads, runs)), self.inputs)

    def dequantised(self) -> Tensor:
        pieces = (piece for part in self.parts for _, piece in part.pieces(self.inputs))
        return torch.cat([p.dequantised() if isinstance(p, Codes) else p.float() for p in pieces])


Weight = Tensor | Quantised


def concatenate(weights: Sequence[Weight], rows: Tensor | None = None) -> Weight:
    """Their outputs in order, or only the ascending `rows` of those. The formats may differ."""
    if len(tensors := [each for each in weights if isinstance(each, Tensor)]) == len(weights):
        if rows is not None:  # first, so that the other rows of a mapped file are never read
            starts = accumulate(map(len, tensors), initial=0)
            own = (rows - start for start in starts)
            tensors = [t[r[(r >= 0) & (r < len(t))]] for t, r in zip(tensors, own, strict=False)]
        return torch.cat(tensors)
    lazy = [Quantised.of(w.__getitem__, *w.shape) if isinstance(w, Tensor) else w for w in weights]
    whole = Quantised(tuple(p for each in lazy for p in each.parts if len(p.rows)), lazy[0].inputs)
    return whole if rows is None else whole[rows]


def dequantised(weight: Weight) -> Tensor:
    return weight.dequantised() if isinstance(weight, Quantised) else weight
