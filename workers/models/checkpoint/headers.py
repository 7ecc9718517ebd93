"""Reads the names, types and shapes of safetensors from files or the hub, without their weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from .files import ModelError

_TABLES = ("embed_tokens", "word_embeddings", "backbone.embeddings")


class TensorHeader(NamedTuple):
    """One stored tensor."""

    dtype: str  # as safetensors names it, such as "BF16"
    shape: tuple[int, ...]


Headers = Mapping[str, TensorHeader]  # by the tensors' names


def read_headers(path: Path) -> Headers:
    """Return the tensors of one safetensors file."""
    try:
        with safe_open(path, "numpy") as tensors:
            names = tensors.keys()
            slices = {name: tensors.get_slice(name) for name in names}
            return {
                name: TensorHeader(each.get_dtype(), tuple(each.get_shape()))
                for name, each in slices.items()
            }
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error


def main_dtype(headers: Headers) -> str:
    """Return the type that counts as a model's own: that of its word embeddings.

    If no table has a known name, it is the type of the first weight. Other tensors may be masks.
    """
    tables = [name for name in headers if any(table in name for table in _TABLES)]
    weights = [name for name in headers if name.endswith(".weight")]
    return headers[(tables or weights or list(headers))[0]].dtype
