"""The matmuls, lookups and attention of a transformers model, done by the kernels.

The modules compute in float32 on every back end, so values are cast on the way in and out.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....kernels.interface import Heads, Kernels, PagedKV, Rotation
from ....kernels.linear import Matrix
from .tape import launch

_NO_ROTATION = Rotation(None)  # the modules have already rotated queries and keys


def multiply(kernels: Kernels, x: Tensor, matrix: Matrix) -> Tensor:
    """Return `x @ matrix.T`, for `x` with any leading dimensions."""
    rows = x.reshape(-1, matrix.inputs).to(kernels.dtype).contiguous()
    out = rows.new_empty(rows.shape[0], matrix.outputs)
    if rows.shape[0]:
        launch(kernels.linear, rows, matrix, out)
    return out.view(*x.shape[:-1], matrix.outputs).float()


@dataclass(frozen=True)
class PackedWeight:
    """The operations of a `WeightHandle` whose weight the back end holds."""

    name: str
    kernels: Kernels
    matrices: tuple[Matrix, ...]  # one, or one for each expert of a stack

    @property
    def matrix(self) -> Matrix:
        [matrix] = self.matrices
        return matrix

    def member(self, index: int) -> "PackedWeight":
        return PackedWeight(self.name, self.kernels, (self.matrices[index],))

    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        return multiply(self.kernels, x, self.matrix)  # it was transposed as it was packed

    def look_up(self, ids: Tensor) -> Tensor:
        # A table may have fewer rows than the vocabulary, and the kernel checks no bounds.
        rows = ids.flatten().clamp(0, self.matrix.outputs - 1).int()
        out = rows.new_empty(len(rows), self.matrix.inputs, dtype=self.kernels.dtype)
        launch(self.kernels.embed, rows, self.matrix, 1.0, out)
        return out.view(*ids.shape, self.matrix.inputs).float()

    def read(self) -> None:
        raise RuntimeError(f"the model read {self.name} in a way that its probe did not show")


def paged_attention(
    kernels: Kernels,
    heads: Heads,
    projections: tuple[Tensor, Tensor, Tensor],
    options: dict[str, Any],
    positions: Tensor,
    cache: Tensor,
    pages: PagedKV,
) -> Tensor:
    """Store the keys and values among `projections`, and attend as `flat.Attend` describes."""
    key_size, value_size = projections[1].shape[3], projections[2].shape[3]
    by_token = [part[0].transpose(0, 1) for part in projections]  # [tokens, heads, size]
    if key_size != value_size:
        by_token = [F.pad(part, (0, heads.size - part.shape[2])) for part in by_token]
    qkv = torch.cat(by_token, 1).flatten(1).to(kernels.dtype).contiguous()
    queries = qkv[:, : heads.queries * heads.size]
    out = qkv.new_empty(queries.shape)
    scale = options.get("scaling") or key_size**-0.5
    launch(kernels.rotate_and_store, qkv, heads, positions, _NO_ROTATION, cache, pages)
    sinks, soft_cap = options.get("s_aux"), options.get("softcap")
    launch(kernels.paged_attention, queries, heads, scale, cache, pages, out, sinks, soft_cap)
    return out.view(1, -1, heads.queries, heads.size)[..., :value_size].float().contiguous()
