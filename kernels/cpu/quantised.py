"""Packs a quantised weight as `csrc/part.h` lays down."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..interface import Matrix
from ..quantised import E4M3, SCALE_DTYPES, Codes, Factor, Part, Quantised, Table
from .build import load_quantised_library
from .memory import Arena

_ALIGNMENT = 64
_PART_FIELDS = 25  # of `Part` in part.h
_INTEGER_LAYOUTS = (  # the narrowest first
    *("four_bits", "table_of_32s", "table_of_16s"),
    *("five_bits", "six_bits", "eight_bits"),
)


@dataclass(frozen=True)
class PartedMatrix(Matrix):
    """`data` starts with a struct for each part, and holds all that they point to."""

    parts: int


class _Layout(ctypes.Structure):
    _fields_ = (
        ("routines", ctypes.c_void_p * 3),
        ("pack", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)),
        *((name, ctypes.c_int64) for name in ("bits", "group", "zero", "group_width")),
    )


@dataclass(frozen=True)
class _Coding:
    layout: _Layout
    centre: int = 0
    stored: np.ndarray | None = None  # what to store for each code, if not the code
    table: bytes = bytes(16)


@cache
def _coding(library: ctypes.CDLL, table: Table, span: int) -> _Coding:
    """The narrowest layout for these values, whose factors change every `span` inputs."""
    if table == E4M3 and span % 16 == 0:
        return _Coding(_Layout.in_dll(library, "float8"))
    values = np.array(table).astype(np.int8).astype(int)
    for name in _INTEGER_LAYOUTS if tuple(values) == table else ():
        layout = _Layout.in_dll(library, name)
        if span % layout.group:
            continue
        if name.startswith("table"):
            if len(values) <= 16:
                return _Coding(layout, table=bytes(np.resize(values + layout.zero, 16).astype("B")))
        elif np.ptp(values) < 1 << layout.bits:
            half = 1 << (layout.bits - 1)
            centre = 0 if -half <= values.min() and values.max() < half else min(values) + half
            stored = (values - centre + layout.zero).astype("B")
            same = np.array_equal(stored, np.arange(len(values)))
            return _Coding(layout, int(centre), None if same else np.resize(stored, 256))
    raise ValueError(
        f"no CPU kernel takes {len(table)} values from {min(table)} to {max(table)} with a scale "
        f"for each {span} inputs; use FP8 or int8 values with scales for multiples of 32"
    )


def _slots(codes: Codes) -> list[Factor | None]:
    return [*(*codes.scales, None, None)[:2], *(*codes.offsets, None, None)[:2]]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class _PlainPart:
    order, head_bytes = None, 0

    def __init__(self, packer: "Packer", inputs: int) -> None:
        self._pack = packer.pack_plain
        self.panel_bytes = packer.plain_row_bytes * packer.panel_width
        self.rounding, self.prepared_width = None, inputs + -inputs % 16

    def describe(self, head: Tensor) -> tuple[int, list[int]]:
        return 0, [self.panel_bytes, *[0] * 17]

    def fill(self, address: int, data: Tensor, panel: int, panels: int, piece: Tensor) -> None:
        self._pack(piece, data[panel * self.panel_bytes :])


class _CodedPart:
    def __init__(self, packer: "Packer", sample: Codes) -> None:
        library, width = load_quantised_library(*packer.compiler), packer.panel_width
        chunk, inputs = ctypes.c_int64.in_dll(library, "chunk_inputs").value, sample.codes.shape[1]
        self._factors, self._codes_at, finest = [], 0, chunk
        for factor in _slots(sample):
            if factor is None:
                self._factors += [0, 0, -1]
                continue
            span = chunk if factor.span >= inputs else math.gcd(factor.span, chunk)
            number = SCALE_DTYPES.index(factor.values.dtype)
            self._factors += [number, span.bit_length() - 1, self._codes_at]
            self._codes_at += chunk // span * width * factor.values.itemsize
            finest = min(finest, span)
        self._codes_at += -self._codes_at % min(2 * width, _ALIGNMENT)

        self._coding = _coding(library, sample.table, finest)
        layout = self._coding.layout
        groups, group_bytes = -(-inputs // layout.group), layout.group * width * layout.bits // 8
        self._chunk_bytes = self._codes_at + chunk // layout.group * group_bytes
        self.panel_bytes = -(-inputs // chunk) * self._codes_at + groups * group_bytes

        self._head = self._coding.table * (_ALIGNMENT // 16)
        order = b"" if sample.order is None else sample.order.int().numpy().tobytes()
        self._head += order
        self.head_bytes = _aligned(len(self._head))
        self.rounding = (layout.group, layout.zero, layout.group_width, order)
        self.prepared_width = groups * layout.group_width

    def describe(self, head: Tensor) -> tuple[int, list[int]]:
        """Writes the table and the order. Returns the routines, and the fields after `inputs`."""
        head.numpy()[: len(self._head)] = np.frombuffer(self._head, "B")
        table = head.data_ptr()
        order = table + _ALIGNMENT if len(self._head) > _ALIGNMENT else 0
        sizes = (self.panel_bytes, self._chunk_bytes, self._codes_at)
        fields = [*sizes, *self._factors, self._coding.centre, table, order]
        return ctypes.addressof(self._coding.layout), fields

    def fill(self, address: int, data: Tensor, panel: int, panels: int, piece: Codes) -> None:
        codes, stored = piece.codes.contiguous(), self._coding.stored
        fields = [codes.data_ptr(), 0 if stored is None else stored.ctypes.data, panel, panels]
        factors = [f and Factor(f.values.contiguous(), f.span) for f in _slots(piece)]
        for f in factors:
            fields += [f.values.data_ptr(), f.values.shape[1], f.span] if f else [0, 0, 0]
        self._coding.layout.pack(address, np.array(fields, np.int64).tobytes())


@dataclass(frozen=True)
class Packer:
    compiler: Sequence[str]
    panel_width: int
    plain_row_bytes: int
    pack_plain: Callable[[Tensor, Tensor], None]  # rows, to panels

    def pack(self, weight: Quantised, bias: Tensor | None, arena: Arena) -> PartedMatrix:
        width, inputs = self.panel_width, weight.inputs
        plans, first = [], 0
        for part in weight.parts:
            sample, end = part.sample, first + len(part.rows)
            kind = (
                _CodedPart(self, sample) if isinstance(sample, Codes) else _PlainPart(self, inputs)
            )
            # Its first and last rows repeat, to fill the panels that it shares with its neighbours.
            rows = torch.arange(-(first % width), end - first + -end % width).clamp(
                0, end - first - 1
            )
            plans.append((kind, Part(part.read, part.rows[rows]), first, end))
            first = end

        # The panels of all parts are one stream.
        sizes = [_aligned(8 * _PART_FIELDS * len(plans)), *(plan[0].head_bytes for plan in plans)]
        sizes += [kind.panel_bytes * len(part.rows) // width for kind, part, *_ in plans]
        data = arena.zeros((sum(sizes),), torch.uint8)
        structs, *spaces = data.split(sizes)
        prepared, prepared_end = {}, 0
        for at, (kind, part, first, end) in enumerate(plans):
            if kind.rounding not in prepared:
                prepared[kind.rounding] = prepared_end
                prepared_end += kind.prepared_width
            panels = spaces[len(plans) + at]
            routines, fields = kind.describe(spaces[at])
            struct = structs.view(torch.int64)[at * _PART_FIELDS :][:_PART_FIELDS]
            place = (panels.data_ptr(), first, end, inputs)
            struct.numpy()[:] = (routines, *place, *fields, prepared[kind.rounding], prepared_end)
            for start, piece in part.pieces(inputs, width):
                count = len(piece.codes if isinstance(piece, Codes) else piece)
                kind.fill(struct.data_ptr(), panels, start // width, count // width, piece)
        return PartedMatrix(data, bias, len(weight), inputs, len(plans))
