"""Converts tensors and shapes to the fields of the argument structs in `csrc/`."""

import torch
from torch import Tensor

from ..interface import Heads, PagedKV
from ..linear import Matrix
from .launcher import Argument
from .quantised import PartedMatrix


def rows(x: Tensor | None) -> tuple[Argument, Argument]:
    """Return the fields of a `Rows` struct: the data and the stride between rows."""
    if x is None:
        return None, 0
    assert x.dtype == torch.float32, f"activations are float32, not {x.dtype}"
    return x, x.stride(0)


def by_head(x: Tensor) -> tuple[Argument, ...]:
    """Return the fields of a `ByHead` struct: a `Rows`, and the stride between heads."""
    return *rows(x), x.stride(1)


def ints(x: Tensor) -> Tensor:
    """Return `x`, after checking that a kernel can read it as an int32 array."""
    assert x.dtype == torch.int32 and x.is_contiguous(), "indices are contiguous int32"
    return x


def of_matrix(matrix: Matrix) -> tuple[Argument, ...]:
    """Return the fields of a `Matrix` struct."""
    parts = matrix.parts if isinstance(matrix, PartedMatrix) else 0
    return matrix.data, matrix.bias, matrix.outputs, matrix.inputs, parts


def of_bank(side: Tensor) -> tuple[Argument, ...]:
    """Return the fields of an `AddLora::Side` struct, for a bank's `down` or `up`."""
    return side, side.stride(0), side.stride(1)


def of_cache(cache: Tensor | None, pages: PagedKV | None, heads: Heads) -> tuple[Argument, ...]:
    """Return the fields of a `Cache` struct."""
    blocks = (0, 0) if cache is None or pages is None else (cache.stride(0), pages.block_size)
    return cache, *blocks, *of_heads(heads), heads.latent


def of_heads(heads: Heads) -> tuple[int, int, int]:
    """Return the fields of a `Heads` struct."""
    return heads.queries, heads.kv, heads.size
