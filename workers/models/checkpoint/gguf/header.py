"""Parses what precedes a GGUF file's weights.

`gguf.GGUFReader` makes numpy arrays of every token and merge, which takes seconds and gigabytes.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

Read = Callable[[int, int], bytearray]  # from an offset, so many bytes

_VERSIONS = (2, 3)
_READ_BYTES = 4 << 20
_MOST_BYTES = 256 << 20  # a larger header is a damaged length
_LENGTH = struct.Struct("<Q")
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[tuple[str, tuple[int, ...], int, int]]  # name, shape, type, offset
    size: int  # offsets count from here


def read_header(read: Read, file_size: int) -> Header:
    """Raises `ValueError`, with words that follow the file's name."""
    cursor = _Cursor(read, file_size)
    if file_size < 4 or cursor.numbers("4s") != (b"GGUF",):
        raise ValueError("is not a GGUF file: it does not begin with GGUF")
    version, tensor_count, key_count = cursor.numbers("IQQ")
    if version not in _VERSIONS:
        raise ValueError(f"has GGUF version {version}; supported: 2 and 3, little-endian")
    metadata = {cursor.string(): cursor.value(*cursor.numbers("I")) for _ in range(key_count)}
    tensors = []
    for _ in range(tensor_count):
        name = cursor.string()
        rank = cursor.numbers("I")
        *innermost_first, kind, offset = cursor.numbers(f"{rank}QIQ")
        tensors.append((name, tuple(reversed(innermost_first)), kind, offset))
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"is damaged: general.alignment is {alignment!r}")
    return Header(metadata, tensors, cursor.at + -cursor.at % alignment)


class _Cursor:
    def __init__(self, read: Read, size: int) -> None:
        self._read = read
        self._size = size
        self._data = bytearray()
        self.at = 0

    def numbers(self, layout: str, count: int = 1) -> tuple:
        start = self._pass(struct.calcsize("<" + layout) * count)
        return struct.unpack_from(f"<{count if count != 1 else ''}{layout}", self._data, start)

    def string(self) -> str:
        start = self._pass(*_LENGTH.unpack_from(self._data, self._pass(_LENGTH.size)))
        return self._data[start : self.at].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind == GGUFValueType.ARRAY:
            inner, count = self.numbers("IQ")
            if inner in _NUMBERS:
                return list(self.numbers(_NUMBERS[inner], count))
            return [self.value(inner) for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"is damaged: a value before byte {self.at} has the type {kind}")
        (number,) = self.numbers(_NUMBERS[kind])
        # The shortest decimal is the one that the original config had.
        return float(str(np.float32(number))) if kind == GGUFValueType.FLOAT32 else number

    def _pass(self, length: int) -> int:
        start = self.at
        self.at = self.at + length
        if (held := len(self._data)) < self.at:
            if self.at > min(self._size, _MOST_BYTES):
                raise ValueError(f"is cut short or damaged: its header breaks off at byte {start}")
            self._data += self._read(held, min(self.at + _READ_BYTES, self._size) - held)
        return start
