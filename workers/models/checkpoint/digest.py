"""Digests of a checkpoint's files. They cover no path or time, so every copy has the same ones."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128

from .files import ModelError

CHUNK_BYTES = 32 << 20  # each chunk is hashed by one thread, so this size shapes the digest
_READ_BYTES = 256 << 10  # small enough to be hashed from the CPU's cache
_THREADS = 8


def digest_files(paths: Sequence[Path]) -> str:
    """Return a digest of every byte of the files, in the order given."""
    try:
        sizes = [path.stat().st_size for path in paths]
        chunks = [
            (path, start, min(start + CHUNK_BYTES, size))
            for path, size in zip(paths, sizes, strict=True)
            for start in range(0, size, CHUNK_BYTES)
        ]
        with ThreadPoolExecutor(_THREADS, "digest") as threads:
            digests = list(threads.map(lambda chunk: _digest_chunk(*chunk), chunks))
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or paths[0].parent}: {error}") from error
    return digest_value([sizes, digests])


def digest_value(value: object) -> str:
    """Return a digest of JSON data that does not depend on the order of its keys."""
    return xxh3_128(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _digest_chunk(path: Path, start: int, end: int) -> str:
    digest = xxh3_128()
    with path.open("rb", buffering=0) as file:
        for offset in range(start, end, _READ_BYTES):
            digest.update(os.pread(file.fileno(), min(_READ_BYTES, end - offset), offset))
    return digest.hexdigest()
