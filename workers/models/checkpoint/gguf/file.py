"""Opens a model's GGUF file, or all the splits of it, and locates its tensors."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, Self

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from ..files import ModelError
from . import ollama
from .header import Read, read_header

FLOAT_TYPES = ("F32", "F16", "BF16")
TYPES = (
    *FLOAT_TYPES,
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ2_XXS",
    "IQ2_XS",
    "IQ2_S",
    "IQ3_XXS",
    "IQ3_S",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
)
SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")

_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


def split_names(name: str) -> list[str]:
    """Return the names of all of a model's splits, given the name of any one."""
    if not (match := SPLIT.search(name)):
        return [name]
    return [SPLIT.sub(rf"-{n + 1:05}-of-\1", name) for n in range(int(match[1]))] or [name]


@dataclass(frozen=True)
class GgufSplit:
    """One file of a model, which may be local or on the hub."""

    name: str
    size: int
    read: Read

    @classmethod
    def at(cls, path: Path) -> Self:
        """Open the local file at `path`."""
        try:
            with path.open("rb") as file:
                return cls(str(path), file.seek(0, os.SEEK_END), partial(_read, path))
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from error


def _read(path: Path, offset: int, length: int) -> bytearray:
    """Read bytes from a file. It is not mapped, since that would count as a copy of the weights."""
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data := bytearray(length)) < length:
            raise ModelError(f"{path} was cut short while it was being read")
        return data


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a GGUF file. Every dimension but the last counts as rows."""

    name: str
    part: GgufSplit  # the file that holds it
    offset: int
    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # outermost first

    @property
    def weights(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        return self.shape[-1] // weights * size

    @property
    def size(self) -> int:
        """The size in bytes."""
        return prod(self.shape[:-1]) * self.row_bytes

    def rows(self, start: int, count: int) -> bytearray:
        """Read the bytes of `count` rows, from row `start`."""
        return self.part.read(self.offset + start * self.row_bytes, count * self.row_bytes)

    def narrow(self, start: int, count: int) -> Self:
        """Return `count` of the rows, from row `start`, as a matrix. Nothing is read."""
        offset = self.offset + start * self.row_bytes
        return replace(self, offset=offset, shape=(count, self.shape[-1]))


class GgufFile:
    """A model's metadata and tensors, from all of its splits.

    Opening it checks that every tensor is complete and of a supported type.
    """

    def __init__(self, parts: Sequence[GgufSplit]) -> None:
        self.name = parts[0].name
        self.parts = parts
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, StoredTensor] = {}
        for index, part in enumerate(parts):
            try:
                self._add(index, part)
            except (ValueError, RecursionError) as error:
                raise ModelError(f"{part.name} {error}") from error
        if (listed := self.metadata.get("split.tensors.count")) not in (None, len(self.tensors)):
            raise ModelError(f"{self.name} lists {listed} tensors, but has {len(self.tensors)}")
        self.architecture: str = self.require("general.architecture")
        try:
            ollama.translate(self)
        except (ValueError, TypeError, IndexError) as error:
            raise ModelError(f"{self.name} {error}") from error

    def require(self, key: str) -> Any:
        """Return a key's value, or raise `ModelError` if the file lacks it."""
        if key not in self.metadata:
            raise ModelError(f"{self.name} lacks the key {key}")
        return self.metadata[key]

    def _add(self, index: int, part: GgufSplit) -> None:
        header = read_header(part.read, part.size)
        number = header.metadata.get("split.no", 0)
        count = header.metadata.get("split.count") or 1
        if (number, count) != (index, len(self.parts)):
            raise ValueError(
                f"is split {number + 1} of {count}, so its name must end in "
                f"-{number + 1:05}-of-{count:05}.gguf, beside the others"
            )
        self.metadata = header.metadata | self.metadata
        for name, shape, number, offset in header.tensors:
            kind = _TYPE_NAMES.get(number, f"number {number}")
            # A drafting head's `d2t` is a list of token ids.
            if kind not in (("I64",) if name == "d2t" else TYPES):
                raise ValueError(f"stores {name} as {kind}; supported: {', '.join(TYPES)}")
            block = GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]
            if not shape or 0 in shape or shape[-1] % block or name in self.tensors:
                raise ValueError(f"is damaged: {name} is repeated, or is no whole {kind} blocks")
            tensor = StoredTensor(name, part, header.size + offset, kind, shape)
            self.tensors[name] = tensor
            if (end := tensor.offset + tensor.size) > part.size:
                raise ValueError(
                    f"is cut short: it has {part.size:,} bytes, and {name} ends at {end:,}"
                )
