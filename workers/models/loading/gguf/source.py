"""Reads a GGUF file's tensors under transformers' names."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from .....kernels.linear import Matrix
from .....kernels.quantised import Quantised, concatenate, dequantised
from ...checkpoint import GgufCheckpoint, ModelError
from ...checkpoint.gguf.file import StoredTensor
from ...checkpoint.gguf.names import fused_into, stored_names
from ..packer import Packer, PackingSource
from ..source import ExpertWeights, Rows
from .blocks import FLOATS
from .conventions import Conventions
from .rows import read_rows, select


def stored_dtype(checkpoint: GgufCheckpoint) -> torch.dtype:
    """Return the type of most of the file's matrices, or bfloat16 if they are quantised."""
    sizes: Counter[str] = Counter(BF16=0)
    for tensor in checkpoint.file.tensors.values():
        if len(tensor.shape) > 1:
            sizes[tensor.type] += tensor.size
    return FLOATS.get(sizes.most_common(1)[0][0], torch.bfloat16)


class GgufSource(PackingSource):
    """The weights of a GGUF checkpoint, with the converter's changes undone."""

    def __init__(self, checkpoint: GgufCheckpoint, packer: Packer) -> None:
        self.name = checkpoint.name
        self._packer = packer
        self._file = checkpoint.file
        self._config = checkpoint.config
        self._conventions = Conventions(self._file.architecture, self._config)

    def matrix(self, outputs: Mapping[str, int], inputs: int, rows: Rows = None) -> Matrix:
        weights = [self._weight(f"{name}.weight", count, inputs) for name, count in outputs.items()]
        bias = None
        if any(self._has(f"{name}.bias") for name in outputs):
            bias = torch.cat([self._bias(name, count) for name, count in outputs.items()])
        return self._packer.linear(next(iter(outputs)), select(weights, rows), bias, rows)

    def experts(self, weights: ExpertWeights, rows: Rows = None) -> Iterator[Matrix]:
        name = weights.name.removesuffix(".weight")
        count = weights.count
        stacks = self._tensors(f"{name}.weight", count, weights.outputs, weights.inputs, joined=1)
        biases = None
        if self._has(f"{name}.bias"):
            stored = self._tensors(f"{name}.bias", count, weights.outputs, joined=1)
            biases = torch.cat([_floats(tensor).view(count, -1) for tensor in stored], 1)
        size = weights.outputs // len(stacks)
        for expert in range(count):
            parts = [read_rows(stack.narrow(expert * size, size)) for stack in stacks]
            bias = None if biases is None else biases[expert]
            yield self._packer.linear(weights.name, select(parts, rows), bias, rows)

    def dense(self, name: str, outputs: int, inputs: int, rows: Rows = None) -> Tensor:
        names = stored_names(self._file, f"{name}.weight")
        if not name.endswith("kv_b_proj") or len(names) == 1:
            return dequantised(select([self._weight(f"{name}.weight", outputs, inputs)], rows))
        # The converter has split kv_b_proj into a transposed key half and a value half.
        heads = self._config.num_attention_heads
        values = self._config.v_head_dim
        shapes = (heads, inputs, outputs // heads - values), (heads, values, inputs)
        held_heads = torch.arange(heads) if rows is None else (rows // (outputs // heads)).unique()
        transposed_keys, to_values = (
            _read_heads(self._tensor(stored, *shape), shape, held_heads)
            for stored, shape in zip(names, shapes, strict=True)
        )
        return torch.cat([transposed_keys.mT, to_values], 1).flatten(0, 1)

    def vector(self, name: str, *shape: int) -> Tensor:
        values = self._conventions.original_values(name, self._values(name, *shape))
        return values.to(self._packer.device)

    def table(self, name: str, tokens: range, columns: int) -> Matrix:
        [stored] = stored_names(self._file, f"{name}.weight")
        count = self._file.tensors[stored].shape[0] if stored in self._file.tensors else 0
        rows = read_rows(self._tensor(stored, count, columns))[tokens.start : tokens.stop]
        return self._packer.table(select([rows]), len(tokens))

    def has_table(self, name: str) -> bool:
        return self._has(f"{name}.weight")

    def equal_tables(self, first: str, second: str) -> bool:
        return False  # a tied model's file has only one table

    def _weight(self, name: str, outputs: int, inputs: int) -> Quantised:
        columns = self._conventions.column_order(name)
        parts = [read_rows(tensor, columns) for tensor in self._tensors(name, outputs, inputs)]
        weight = cast(Quantised, concatenate(parts))
        rows = self._conventions.row_order(name, outputs)
        return weight if rows is None else weight[rows]

    def _bias(self, name: str, size: int) -> Tensor:
        name += ".bias"
        return self._values(name, size) if self._has(name) else torch.zeros(size)

    def _values(self, name: str, *shape: int) -> Tensor:
        values = torch.cat([_floats(tensor) for tensor in self._tensors(name, *shape)]).view(shape)
        rows = self._conventions.row_order(name, shape[0])
        return values if rows is None else values[rows]

    def _has(self, name: str) -> bool:
        first = stored_names(self._file, name)[0]
        return first in self._file.tensors or fused_into(first)[0] in self._file.tensors

    def _tensors(self, name: str, *shape: int, joined: int = 0) -> list[StoredTensor]:
        """Return the stored tensors that make up `name`.

        If there are several, each has an equal part of the dimension `joined`.
        """
        names = stored_names(self._file, name)
        part_shape = list(shape)
        part_shape[joined] //= len(names)
        return [self._tensor(stored, *part_shape) for stored in names]

    def _tensor(self, stored: str, *shape: int) -> StoredTensor:
        """Return the tensor with this GGUF name, and check its shape."""
        tensor = self._file.tensors.get(stored) or self._unfused(stored, shape[0])
        if tensor is None:
            raise ModelError(f"model {self.name!r} lacks the tensor {stored}")
        # The converter adds and drops dimensions of size one, and stores a grouped norm's weight
        # with a row for each group.
        as_vector = len(shape) == 1 and tensor.weights == shape[0]
        if not as_vector and [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise ModelError(
                f"model {self.name!r}: {tensor.name} has the shape {tensor.shape}, but its keys "
                f"imply {shape}"
            )
        return tensor

    def _unfused(self, stored: str, rows: int) -> StoredTensor | None:
        """Return the `rows` rows of `stored` from a fused tensor that holds it, if there is one."""
        name, section = fused_into(stored)
        if (fused := self._file.tensors.get(name)) is None:
            return None
        if len(fused.shape) == 1:  # a bias
            fused = replace(fused, shape=(*fused.shape, 1))
        count = fused.shape[0]
        if rows * max(1, -section) >= count:  # no rows would be left for the other sections
            return None
        start = 0 if section == 0 else count + section * rows
        return fused.narrow(start, rows)


def _read_heads(tensor: StoredTensor, shape: tuple[int, int, int], heads: Tensor) -> Tensor:
    """Read some `heads` of a tensor of `shape` `[heads, rows, columns]`, as floats."""
    rows = torch.arange(shape[0] * shape[1]).view(shape[:2])[heads]
    return read_rows(tensor)[rows.flatten()].dequantised().unflatten(0, rows.shape)


def _floats(tensor: StoredTensor) -> Tensor:
    return dequantised(read_rows(tensor)).float().flatten()
