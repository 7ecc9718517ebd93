"""Parses a GGUF file's header: its metadata and the list of its tensors.

`gguf.GGUFReader` is not used because it makes a numpy array of every token and merge, which takes
seconds and gigabytes.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

Read = Callable[[int, int], bytearray]  # takes an offset and a length, and returns those bytes

_VERSIONS = (2, 3)
_READ_BYTES = 4 << 20
_MAX_HEADER_BYTES = 256 << 20  # a longer header can only come from a damaged length field
_LENGTH = struct.Struct("<Q")
# The `struct` format of each numeric GGUF value type.
_NUMBER_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class Header:
    """What precedes the weights in one file."""

    metadata: dict[str, Any]
    tensors: list[tuple[str, tuple[int, ...], int, int]]  # name, shape, type, offset
    size: int  # in bytes, with padding; the tensors' offsets count from here


def read_header(read: Read, file_size: int) -> Header:
    """Parse a header. Raises a `ValueError` whose message is meant to follow the file's name."""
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
        [rank] = cursor.numbers("I")
        *innermost_first, kind, offset = cursor.numbers(f"{rank}QIQ")
        tensors.append((name, tuple(reversed(innermost_first)), kind, offset))
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"is damaged: general.alignment is {alignment!r}")
    padding = -cursor.position % alignment
    return Header(metadata, tensors, cursor.position + padding)


class _Cursor:
    """Reads little-endian values one after another, fetching more of the file as needed."""

    def __init__(self, read: Read, size: int) -> None:
        self._read = read
        self._size = size
        self._data = bytearray()
        self.position = 0

    def numbers(self, layout: str, count: int = 1) -> tuple:
        """Read values in the `struct` format `layout`. With a `count`, it must be one letter."""
        start = self._advance(struct.calcsize("<" + layout) * count)
        return struct.unpack_from(f"<{count if count != 1 else ''}{layout}", self._data, start)

    def string(self) -> str:
        [length] = _LENGTH.unpack_from(self._data, self._advance(_LENGTH.size))
        start = self._advance(length)
        return self._data[start : self.position].decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """Read an array of strings. A vocabulary has so many that the usual case makes no calls."""
        strings = []
        data = self._data
        unpack = _LENGTH.unpack_from
        for _ in range(count):
            start = self.position + _LENGTH.size
            if start <= len(data) and (end := start + unpack(data, self.position)[0]) <= len(data):
                strings.append(data[start:end].decode("utf-8", "replace"))
                self.position = end
            else:
                strings.append(self.string())
        return strings

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind == GGUFValueType.ARRAY:
            inner, count = self.numbers("IQ")
            if inner in _NUMBER_FORMATS:
                return list(self.numbers(_NUMBER_FORMATS[inner], count))
            if inner == GGUFValueType.STRING:
                return self.strings(count)
            return [self.value(inner) for _ in range(count)]
        if kind not in _NUMBER_FORMATS:
            raise ValueError(f"is damaged: a value before byte {self.position} has the type {kind}")
        (number,) = self.numbers(_NUMBER_FORMATS[kind])
        # The shortest decimal that rounds to this float32 is the original config's value.
        return float(str(np.float32(number))) if kind == GGUFValueType.FLOAT32 else number

    def _advance(self, length: int) -> int:
        """Move past `length` bytes, fetching them if need be, and return where they start."""
        start = self.position
        self.position = self.position + length
        if (buffered := len(self._data)) < self.position:
            if self.position > min(self._size, _MAX_HEADER_BYTES):
                raise ValueError(f"is cut short or damaged: its header breaks off at byte {start}")
            self._data += self._read(
                buffered, min(self.position + _READ_BYTES, self._size) - buffered
            )
        return start
