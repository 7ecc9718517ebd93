"""The one form into which every quantised format decodes: weight = scale x table[code] - offset.

A format is a function from row numbers to `Codes`. A back end calls it for a few rows at a time and
packs them in a layout of its own, so no matrix is ever held unpacked.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

Table = tuple[float, ...]  # the value that each code stands for

_PIECE_CODES = 1 << 20


def counting(bits: int, zero: int = 0) -> Table:
    """Return the table in which each code of `bits` bits stands for itself minus `zero`."""
    return tuple(range(-zero, (1 << bits) - zero))


INT8: Table = (*range(128), *range(-128, 0))  # for int8 viewed as uint8
E2M1_DOUBLED: Table = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
E4M3: Table = tuple(  # with 0 for the two codes of NaN
    torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().tolist()
)

# The types that a factor may have, in the order of `Factor::Number` in the C++ sources.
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
    """A scale or an offset that has one value for each `span` consecutive inputs of a row.

    `span` is what many formats call the group size. A row's last span may be partial.
    """

    values: Tensor  # [rows, spans] in one of SCALE_DTYPES, as narrow as the file has them
    span: int  # 16, a multiple of 32, or the whole row
    nibbles: bool = False  # whether the values are int8s from 0 to 15, so that two fit a byte
    among: range | None = None  # for int8s, all the values that the format allows, if they are few

    def expanded(self, inputs: int) -> Tensor:
        """Return the factor in float32, with one value for each input."""
        return self.values.float().repeat_interleave(self.span, 1)[:, :inputs]


@dataclass(frozen=True)
class Fp8Activations:
    """Says that a checkpoint was made for inputs rounded to FP8. A back end need not round them.

    The inputs have a scale for each of the weight's spans, so one for each token or for each block.
    """

    static_scale: float | None = None  # None if each scale comes from its inputs' largest value


@dataclass(frozen=True)
class Codes:
    """Some rows of a quantised matrix.

    The scale is the float32 product of one or two factors, and so is any offset.
    """

    codes: Tensor  # [rows, inputs] uint8
    table: Table  # E4M3, or up to 256 integers that fit int8
    scales: tuple[Factor, ...]  # the shorter span first
    offsets: tuple[Factor, ...] = ()
    order: Tensor | None = None  # column k multiplies input order[k]; the same for all rows
    activations: Fp8Activations | None = None

    @property
    def bits(self) -> int:
        return (len(self.table) - 1).bit_length()

    def dequantised(self) -> Tensor:
        """Return the rows as float32 weights, with their columns in the inputs' order."""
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
    """Consecutive outputs of a matrix that share one format.

    If the part is not quantised, `read` returns a float tensor.
    """

    read: Callable[[Tensor], Codes | Tensor]  # takes int64 row numbers
    rows: Tensor

    @cached_property
    def sample(self) -> Codes | Tensor:
        """The first row, which shows the format."""
        return self.read(self.rows[:1])

    def pieces(self, inputs: int, multiple: int = 1) -> Iterator[tuple[int, Codes | Tensor]]:
        """Read the part a few rows at a time, yielding (first row, those rows).

        Each first row is a multiple of `multiple`.
        """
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
        """Return a weight with a single part, whose rows `read` supplies."""
        return cls((Part(read, torch.arange(outputs)),), inputs)

    def __len__(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    def __getitem__(self, rows: slice | Tensor) -> "Quantised":
        """Select a slice of the outputs, or those that a tensor lists, without reading them."""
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
    """Join weights along their outputs. Their formats may differ.

    If `rows` is given, only those rows of the result are kept. They must be ascending.
    """
    tensors = [weight for weight in weights if isinstance(weight, Tensor)]
    if len(tensors) == len(weights):
        return torch.cat(tensors if rows is None else _select_rows(tensors, rows))
    lazy = [Quantised.of(w.__getitem__, *w.shape) if isinstance(w, Tensor) else w for w in weights]
    parts = tuple(part for weight in lazy for part in weight.parts if len(part.rows))
    whole = Quantised(parts, lazy[0].inputs)
    return whole if rows is None else whole[rows]


def _select_rows(tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    """Select before concatenating, so that the other rows of a mapped file are never read."""
    selected = []
    start = 0
    for tensor in tensors:
        end = start + len(tensor)
        selected.append(tensor[rows[(rows >= start) & (rows < end)] - start])
        start = end
    return selected


def dequantised(weight: Weight) -> Tensor:
    """Return the weight as a float tensor, reading it in full if it is quantised."""
    return weight.dequantised() if isinstance(weight, Quantised) else weight
