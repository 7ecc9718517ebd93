"""Cache identity: the one function that names a block of KV, for routers and workers alike."""

import struct
import sys
from array import array
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from hashlib import sha256

from .requests import Media, Request

HASH_BYTES = 16
_PARENT_TAG = b"p" + struct.pack("<I", HASH_BYTES)

assert sys.byteorder == "little" and array("i").itemsize == 4, "tokens hash as little-endian int32"


def _field(tag: bytes, value: bytes) -> bytes:
    return tag + struct.pack("<I", len(value)) + value


def _chain(
    parent: bytes, data: bytes, stride: int, extras: dict[int, bytes] | None = None, first: int = 0
) -> list[bytes]:
    hashes, tokens_tag = [], b"t" + stride.to_bytes(4, "little")
    for at in range(0, len(data), stride):
        block = _PARENT_TAG + parent + tokens_tag + data[at : at + stride]
        if extras:
            block += extras.get(first + at // stride, b"")
        parent = sha256(block).digest()[:HASH_BYTES]
        hashes.append(parent)
    return hashes


# A long chat's next turn repeats all but its end. 512 runs of 4,096 tokens take about 16 MB.
_RUN_BYTES = 4 * 4096
_remembered_chain = lru_cache(512)(_chain)


@dataclass(frozen=True, slots=True)
class BlockHasher:
    """A full block's hash covers its parent's hash, its tokens and the media that overlap it."""

    root: bytes
    block_size: int
    media: tuple[Media, ...] = ()

    def extend(self, hashes: list[bytes], tokens: Sequence[int]) -> list[bytes]:
        """Append to `hashes` those of the full blocks of `tokens` that it lacks, and return it."""
        size, first, end = self.block_size, len(hashes), len(tokens) // self.block_size
        data, stride = array("i", tokens[first * size : end * size]).tobytes(), 4 * size
        extras = self._extras(first, end) if self.media else None
        for at in range(0, len(data), _RUN_BYTES):
            parent, run = hashes[-1] if hashes else self.root, data[at : at + _RUN_BYTES]
            if extras or len(run) < _RUN_BYTES:
                hashes += _chain(parent, run, stride, extras, len(hashes))
            else:
                hashes += _remembered_chain(parent, run, stride)
        return hashes

    def _extras(self, first: int, end: int) -> dict[int, bytes]:
        extras: dict[int, bytes] = {}
        for item in self.media:
            key = _field(b"m", struct.pack("<II", item.offset, item.length) + item.digest)
            last = (item.offset + item.length - 1) // self.block_size
            for block in range(max(first, item.offset // self.block_size), min(end, last + 1)):
                extras[block] = extras.get(block, b"") + key
        return extras


@dataclass(frozen=True, slots=True)
class CacheIdentity:
    """What the KV of all of a model's workers has in common. Routers hash with it."""

    model: str
    dtype: str
    block_size: int

    def hasher(self, request: Request) -> BlockHasher:
        root = sha256(
            _field(b"M", self.model.encode())
            + _field(b"D", self.dtype.encode())
            + _field(b"B", struct.pack("<I", self.block_size))
            + _field(b"A", request.adapter.digest if request.adapter else b"")
            + _field(b"S", request.salt.encode(errors="surrogatepass"))
        )
        return BlockHasher(root.digest()[:HASH_BYTES], self.block_size, request.media)

    def prompt_hashes(self, request: Request) -> list[bytes]:
        return self.hasher(request).extend([], request.prompt)


@dataclass(frozen=True, slots=True)
class WorkerIdentity:
    """All that can change a bit of KV. Only workers that agree on it give the same answers."""

    cache: CacheIdentity
    backend: str
    instruction_set: str
    kernel_version: str
    products: str  # the type to which a matrix product's inputs are rounded
    kv_dtype: str
    layout: str  # the shape of a block, and the order of a layer's values in it
    code: str = ""  # a digest of the source of the models, the runner and the kernels
    libraries: str = ""  # the versions of those that compute any part of KV
    rotary: str = ""  # a digest of the first rows of the rotary tables, as this machine made them

    def describe(self) -> dict[str, str | int]:
        fields = asdict(self)
        return fields.pop("cache") | fields

    def differences(self, other: "WorkerIdentity") -> list[str]:
        ours, theirs = self.describe(), other.describe()
        return [
            f"{key} is {ours[key]}, not {theirs[key]}" for key in ours if ours[key] != theirs[key]
        ]
