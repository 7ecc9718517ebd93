"""Chooses the layout in `csrc/quantised/` that stores a quantised weight's codes."""

from ctypes import CDLL, CFUNCTYPE, Structure, c_char_p, c_int64, c_void_p
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from ..quantised import E4M3, INT8, Codes, Table, counting

_NARROWEST_FIRST = (
    "two_unsigned",
    "three_bits",
    "table_of_three_bits",
    "four_unsigned",
    "four_bits",
    "table_of_32s",
    "table_of_16s",
    "five_bits",
    "six_bits",
    "eight_bits",
)
# The layouts of `csrc/quantised/blocks.h`, by the table of Q4_K, Q6_K or Q8_0, and the type and
# span of each of its scales and offsets.
_K_FACTORS = (torch.int8, 32), (torch.float16, 256)
_BLOCK_LAYOUTS = {
    (counting(4), _K_FACTORS, _K_FACTORS): "four_bit_blocks",
    (counting(6, 32), ((torch.int8, 16), (torch.float16, 256)), ()): "six_bit_blocks",
    (INT8, ((torch.float16, 32),), ()): "eight_bit_blocks",
}


class Layout(Structure):
    """Mirrors the struct `Description` in `csrc/quantised/routines.cpp`."""

    _fields_ = (
        ("routines", c_void_p * 4),
        ("band_tiles", c_int64),
        ("pack", CFUNCTYPE(None, c_void_p, c_char_p)),
        ("bits", c_int64),
        ("group", c_int64),
        ("zero", c_int64),
        ("wide", c_int64),
        ("group_width", c_int64),
    )


@dataclass(frozen=True)
class Coding:
    """A layout, and how the codes of one table are converted for it."""

    layout: Layout
    centre: int = 0  # subtracted from each value, so that all fit the layout's signed range
    stored: np.ndarray | None = None  # what to store for each code, if not the code
    table: bytes = bytes(16)  # for the layouts that look codes up


def block_coding(library: CDLL, codes: Codes) -> Coding | None:
    """Return the coding of Q4_K, Q6_K or Q8_0 that has one scale for each block of inputs."""
    scales, offsets = (
        tuple((factor.values.dtype, factor.span) for factor in factors)
        for factors in (codes.scales, codes.offsets)
    )
    name = _BLOCK_LAYOUTS.get((codes.table, scales, offsets))
    if name is None or not hasattr(library, name):
        return None
    layout = Layout.in_dll(library, name)
    is_plain = codes.order is None and not any(f.nibbles or f.among for f in codes.scales)
    if not is_plain or codes.codes.shape[1] % layout.group:
        return None
    if codes.table == INT8:  # Its codes are stored as those of any other 8-bit type.
        return replace(choose_coding(library, INT8, layout.group), layout=layout)
    return Coding(layout)


def premultiplied_coding(library: CDLL, codes: Codes) -> Coding | None:
    """Return the coding for Q2_K or Q3_K, whose first scale times any value fits a byte."""
    if len(codes.scales) < 2 or codes.scales[0].span != 16 or codes.scales[1].span % 32:
        return None
    if codes.table == counting(2) and codes.scales[0].nibbles:
        return Coding(Layout.in_dll(library, "two_premultiplied"))
    fits = codes.table == counting(3, 4) and codes.scales[0].among == range(-32, 32)
    if fits and not codes.offsets:
        return Coding(Layout.in_dll(library, "three_premultiplied"))
    return None


@cache
def choose_coding(library: CDLL, table: Table, span: int) -> Coding:
    """Return the narrowest coding for a table whose scales change every `span` inputs."""
    if table == E4M3 and span % 16 == 0:
        return Coding(Layout.in_dll(library, "float8"))
    values = np.array(table).astype(np.int8).astype(int)
    fits_int8 = tuple(values) == table
    candidates = _NARROWEST_FIRST if fits_int8 else ()
    for name in candidates:
        layout = Layout.in_dll(library, name)
        half = 1 << (layout.bits - 1)
        if span % layout.group:
            continue
        if name.startswith("table"):
            if len(values) <= 2 * half:
                return Coding(layout, table=bytes(np.resize(values + layout.zero, 16).astype("B")))
        elif name.endswith("unsigned"):
            if table == counting(layout.bits):
                return Coding(layout)
        elif np.ptp(values) < 2 * half:
            centre = 0 if -half <= values.min() and values.max() < half else values.min() + half
            stored = (values - centre + layout.zero).astype("B")
            same = np.array_equal(stored, np.arange(len(values)))
            return Coding(layout, int(centre), None if same else np.resize(stored, 256))
    raise ValueError(
        f"no CPU kernel takes {len(table)} values from {min(table)} to {max(table)} with a scale "
        f"for each {span} inputs; use FP8 or int8 values, with a scale for a multiple of 32"
    )
