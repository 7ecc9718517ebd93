"""Names a folder's model by its content, without reading a hundred gigabytes."""

import json
import os
from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path

from .files import ModelError

WHOLE_FILE_BYTES = 64 << 20
SAMPLE_BYTES = 4096
SAMPLES_PER_TENSOR = 8

_CONFIGS = ("config.json", "preprocessor_config.json", "processor_config.json")


def content_digest(folder: Path, weight_files: Sequence[Path]) -> str:
    """Covers no path and no time, so every copy of the folder has the same one."""
    configs = [folder / name for name in _CONFIGS if (folder / name).is_file()]
    digest = sha256()
    for path in (*configs, *weight_files):
        try:
            size = path.stat().st_size
            digest.update(f"{path.name}\0{size}\0".encode())
            for piece in [path.read_bytes()] if size <= WHOLE_FILE_BYTES else _samples(path, size):
                digest.update(piece)
        except (OSError, ValueError, KeyError) as error:
            raise ModelError(f"cannot read {path}: {error}") from error
    return digest.hexdigest()[:40]


def sample_ranges(size: int) -> list[tuple[int, int]]:
    """Offsets and lengths, spread over a tensor of so many bytes from end to end."""
    length, gaps = min(SAMPLE_BYTES, size), SAMPLES_PER_TENSOR - 1
    offsets = {(size - length) * n // gaps for n in range(SAMPLES_PER_TENSOR)}
    return [(offset, length) for offset in sorted(offsets)]


def _samples(path: Path, size: int) -> Iterator[bytes]:
    """A safetensors file's header, and pieces of each tensor."""
    with path.open("rb") as file:
        header = file.read(min(size, int.from_bytes(file.read(8), "little")))
        yield header
        tensors = json.loads(header)
        tensors.pop("__metadata__", None)
        for start, end in sorted(tensor["data_offsets"] for tensor in tensors.values()):
            for offset, length in sample_ranges(end - start):
                yield os.pread(file.fileno(), length, 8 + len(header) + start + offset)
