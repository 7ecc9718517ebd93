"""Packs a quantised weight in the layout that `csrc/matmul/part.h` describes."""

import math
from collections.abc import Callable, Hashable
from ctypes import CDLL, addressof, c_int64
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..linear import Matrix
from ..quantised import E4M3, SCALE_DTYPES, Codes, Factor, Part, Quantised
from .codings import block_coding, choose_coding, premultiplied_coding
from .memory import Arena

_LINE = 64  # bytes in a cache line
_PART_FIELDS = 25  # the 8-byte fields of the struct `Part`
_FORMAT_FIELDS = 17  # those from `chunk_bytes` to `order`
_LOW_NIBBLE = len(SCALE_DTYPES)  # in `Factor::Number`
_HIGH_NIBBLE = _LOW_NIBBLE + 1
_ODD = _HIGH_NIBBLE + 1


@dataclass(frozen=True)
class PartedMatrix(Matrix):
    """A matrix whose `data` holds a `Part` struct for each part, then all that those point to."""

    parts: int


@dataclass(frozen=True)
class PlainFormat:
    """The layout of a part that is not quantised. It has the attributes of `_CodedFormat`."""

    panel_bytes: int
    prepared_width: int
    pack: Callable[[Tensor, Tensor], None]  # packs rows into panels

    routines = 0
    rounding = None
    head = b""

    def fields(self, head: int) -> list[int]:
        return [0] * _FORMAT_FIELDS


class _CodedFormat:
    """The layout of a quantised part, worked out from one `sample` row."""

    def __init__(self, library: CDLL, sample: Codes, in_blocks: bool) -> None:
        chunk, width = (c_int64.in_dll(library, n).value for n in ("chunk_inputs", "panel_width"))
        inputs = sample.codes.shape[1]
        self._factors = []
        codes_at = 0  # where a chunk's codes begin, after its factors
        finest = chunk  # the shortest span of any factor
        shares_bytes = _shares_bytes(sample)
        for index, factor in enumerate(_four_factors(sample)):
            if factor is None:
                self._factors += [0, 0, -1]
                continue
            span = chunk if factor.span >= inputs else math.gcd(factor.span, chunk)
            if shares_bytes and index == 2:  # it lies in the first scale's bytes
                self._factors[0] = _LOW_NIBBLE
                self._factors += [_HIGH_NIBBLE, *self._factors[1:3]]
                continue
            is_paired = index == 0 and _pairs_odd_scales(sample)
            number = _ODD if is_paired else SCALE_DTYPES.index(factor.values.dtype)
            self._factors += [number, span.bit_length() - 1, codes_at]
            codes_at += chunk // span * width * factor.values.itemsize
            finest = min(finest, span // 2 if is_paired else span)
        codes_at = _round_up(codes_at, min(2 * width, _LINE))  # to a whole vector

        if sample.table == E4M3 and sample.offsets:
            raise ValueError("no CPU kernel takes FP8 weights with zero points; use symmetric ones")
        coding = block_coding(library, sample) if in_blocks else None
        coding = coding or premultiplied_coding(library, sample)
        self._coding = coding or choose_coding(library, sample.table, finest)
        layout = self._coding.layout
        groups = -(-inputs // layout.group)
        group_bytes = layout.group * width * layout.bits // 8
        self._chunk = [codes_at + chunk // layout.group * group_bytes, codes_at]
        self.panel_bytes = -(-inputs // chunk) * codes_at + groups * group_bytes
        self.prepared_width = groups * layout.group_width
        self.routines = addressof(layout)
        order = b"" if sample.order is None else sample.order.int().numpy().tobytes()
        # The lookup table, repeated to fill a vector, and then the order of the inputs.
        self.head = self._coding.table * (_LINE // 16) + order
        # Everything that decides how a row of inputs is rounded for this part.
        self.rounding = (layout.group, layout.zero, layout.group_width, layout.wide, order)

    def fields(self, head: int) -> list[int]:
        """Return the part's fields from `chunk_bytes` to `order`. `head` is its table's address."""
        order = head + _LINE if len(self.head) > _LINE else 0
        return [*self._chunk, *self._factors, self._coding.centre, head, order]

    def pack(self, piece: Codes, struct: Tensor, panels: Tensor) -> None:
        """Pack the rows of `piece` into `panels`. `struct` is the part's filled-in struct."""
        codes = piece.codes.contiguous()
        stored = self._coding.stored
        factors = [f and Factor(f.values.contiguous(), f.span) for f in _four_factors(piece)]
        fields = [codes.data_ptr(), 0 if stored is None else stored.ctypes.data]
        fields += [len(codes), panels.data_ptr()]
        for f in factors:
            fields += [f.values.data_ptr(), f.values.shape[1], f.span] if f else [0, 0, 0]
        self._coding.layout.pack(struct.data_ptr(), np.array(fields, np.int64).tobytes())


def pack_parts(
    weight: Quantised,
    bias: Tensor | None,
    library: CDLL,
    plain: PlainFormat,
    arena: Arena,
    in_blocks: bool,
) -> PartedMatrix:
    """Read `weight` a few rows at a time, and pack it into one allocation from `arena`.

    `in_blocks` allows the faster layouts of `csrc/quantised/blocks.h`, which round K types.
    """
    width = c_int64.in_dll(library, "panel_width").value
    inputs = weight.inputs
    edges = [0, *accumulate(len(part.rows) for part in weight.parts)]
    parts = [
        _whole_panels(part, index, width) for part, index in zip(weight.parts, edges, strict=False)
    ]
    samples = [part.sample for part in weight.parts]
    formats = [
        _CodedFormat(library, s, in_blocks) if isinstance(s, Codes) else plain for s in samples
    ]

    # The structs, each part's table and order, and then the panels of all parts as one stream.
    heads = [8 * _PART_FIELDS * len(parts), *(len(form.head) for form in formats)]
    sizes = [_round_up(size, _LINE) for size in heads]
    sizes += [f.panel_bytes * len(p.rows) // width for f, p in zip(formats, parts, strict=True)]
    data = arena.zeros((sum(sizes),), torch.uint8)
    structs, *spaces = data.split(sizes)

    # Parts that round their inputs alike share one copy of them in a prepared row.
    prepared: dict[Hashable, int] = {}
    prepared_end = 0
    for index, (part, form) in enumerate(zip(parts, formats, strict=True)):
        if form.rounding not in prepared:
            prepared[form.rounding] = prepared_end
            prepared_end += form.prepared_width
        head, panels = spaces[index], spaces[len(parts) + index]
        head.numpy()[: len(form.head)] = np.frombuffer(form.head, np.uint8)
        struct = structs.view(torch.int64)[index * _PART_FIELDS :][:_PART_FIELDS]
        struct.numpy()[:] = (
            *(
                form.routines,
                panels.data_ptr(),
                edges[index],
                edges[index + 1],
                inputs,
                form.panel_bytes,
            ),
            *(*form.fields(head.data_ptr()), prepared[form.rounding], prepared_end),
        )
        for start, piece in part.pieces(inputs, width):
            target = panels[start // width * form.panel_bytes :]
            if isinstance(piece, Codes):
                assert isinstance(form, _CodedFormat)
                form.pack(piece, struct, target)
            else:
                plain.pack(piece, target)
    return PartedMatrix(data, bias, len(weight), inputs, len(parts))


def _whole_panels(part: Part, first: int, width: int) -> Part:
    """Pad a part to whole panels by repeating its first and last rows.

    `first` is the part's first output. The padding fills the panels that it shares with its
    neighbours.
    """
    indices = torch.arange(first // width * width, _round_up(first + len(part.rows), width)) - first
    return Part(part.read, part.rows[indices.clamp(0, len(part.rows) - 1)])


def _four_factors(codes: Codes) -> list[Factor | None]:
    """Return two scales and then two offsets, with None for each that the format lacks."""
    scales = [*codes.scales, None, None][:2]
    offsets = [*codes.offsets, None, None][:2]
    if _shares_bytes(codes):
        both = codes.scales[0].values | codes.offsets[0].values << 4
        scales[0] = offsets[0] = Factor(both, codes.scales[0].span)
    elif _pairs_odd_scales(codes):
        halves = codes.scales[0].values >> 1
        scales[0] = Factor(halves[:, ::2] | halves[:, 1::2] << 4, 2 * codes.scales[0].span)
    return scales + offsets


def _pairs_odd_scales(codes: Codes) -> bool:
    """Return whether each two of the first scale's values, which are odd, share a byte."""
    scale = codes.scales[0]
    is_odd = scale.among == range(1, 32, 2) and scale.span in (16, 32)
    return is_odd and scale.values.shape[1] % 2 == 0 and scale.values.shape[1] > 2


def _shares_bytes(codes: Codes) -> bool:
    """Return whether the first scale and the first offset are kept as the halves of one byte."""
    if not codes.offsets:
        return False
    scale, offset = codes.scales[0], codes.offsets[0]
    return scale.nibbles and offset.nibbles and scale.span == offset.span


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
