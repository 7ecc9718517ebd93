"""The hashes that identify blocks of KV, computed in the same way by routers and workers."""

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
    """Encode a value with a tag and its length, so that no two lists of fields hash alike."""
    return tag + struct.pack("<I", len(value)) + value


def _chain(
    parent: bytes, data: bytes, stride: int, extras: dict[int, bytes] | None = None, first: int = 0
) -> list[bytes]:
    """Hash each `stride` bytes of `data` as a block, whose parent is the block before it.

    `extras` has more bytes to hash for some blocks, by index. `first` is the first block's index.
    """
    hashes = []
    tokens_tag = b"t" + stride.to_bytes(4, "little")
    for offset in range(0, len(data), stride):
        block = _PARENT_TAG + parent + tokens_tag + data[offset : offset + stride]
        if extras:
            block += extras.get(first + offset // stride, b"")
        parent = sha256(block).digest()[:HASH_BYTES]
        hashes.append(parent)
    return hashes


# A long chat's next turn repeats most of its prompt, so the hashes of whole runs of 4,096 tokens
# are cached. 512 runs take about 16 MB.
_RUN_BYTES = 4 * 4096
_cached_chain = lru_cache(512)(_chain)


@dataclass(frozen=True, slots=True)
class BlockHasher:
    """Hashes a request's full blocks. Each hash covers the parent's, the tokens and any media."""

    root: bytes
    block_size: int
    media: tuple[Media, ...] = ()

    def extend(self, hashes: list[bytes], tokens: Sequence[int]) -> list[bytes]:
        """Append to `hashes` those of the full blocks of `tokens` that it lacks, and return it."""
        size = self.block_size
        first, end = len(hashes), len(tokens) // size
        data = array("i", tokens[first * size : end * size]).tobytes()
        stride = 4 * size
        extras = self._extras(first, end) if self.media else None
        for offset in range(0, len(data), _RUN_BYTES):
            parent = hashes[-1] if hashes else self.root
            run = data[offset : offset + _RUN_BYTES]
            if extras or len(run) < _RUN_BYTES:
                hashes += _chain(parent, run, stride, extras, len(hashes))
            else:
                hashes += _cached_chain(parent, run, stride)
        return hashes

    def _extras(self, first: int, end: int) -> dict[int, bytes]:
        """Return the encoded media that overlap each of the blocks `first:end`, by block index."""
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
        """Return a hasher whose root covers this identity, and the request's adapter and salt."""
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
    """Everything that can change a bit of KV. Only workers that agree on it give equal answers."""

    cache: CacheIdentity
    backend: str
    instruction_set: str
    kernel_version: str
    products: str  # the dtype to which a matmul's inputs are rounded
    kv_dtype: str
    layout: str  # the shape of a block, and the order of a layer's values in it
    code: str = ""  # a digest of the source of the models, the runner and the kernels
    libraries: str = ""  # the versions of the libraries that compute any part of KV
    rotary: str = ""  # a digest of the first rows of the rotary tables, as this machine made them

    def describe(self) -> dict[str, str | int]:
        """Return all fields in one flat mapping, including those of `cache`."""
        fields = asdict(self)
        return fields.pop("cache") | fields

    def differences(self, other: "WorkerIdentity") -> list[str]:
        """Describe each field in which this identity differs from `other`."""
        ours, theirs = self.describe(), other.describe()
        return [
            f"{key} is {ours[key]}, not {theirs[key]}" for key in ours if ours[key] != theirs[key]
        ]
