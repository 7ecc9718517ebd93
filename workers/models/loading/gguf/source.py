"""Reads a GGUF file's tensors under transformers' names, a few rows at a time."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map
from torch import Tensor

from .....kernels.interface import Matrix
from .....kernels.quantised import Codes, Quantised, Weight, concatenate, dequantised
from ...checkpoint import ModelError
from ...checkpoint.gguf.checkpoint import GgufCheckpoint
from ...checkpoint.gguf.file import StoredTensor
from ..packing import Packer
from ..source import OUTPUT_LAYER, ExpertWeights, WeightSource
from .blocks import FLOATS, decode
from .conventions import CONVENTIONS, Conventions

_IN_LAYER = re.compile(r"layers\.(\d+)\.(.+?)(\.weight|\.bias)?")
_ARCHITECTURES = {name: architecture for architecture, name in MODEL_ARCH_NAMES.items()}
_ROTATED = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
_DOWN = ("down_proj", "output_linear.weight")


def stored_dtype(checkpoint: GgufCheckpoint) -> torch.dtype:
    """That of most of its weights, or bfloat16 if they are quantised."""
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.file.tensors.values():
        sizes[tensor.type] += tensor.size if len(tensor.shape) > 1 else 0
    return FLOATS.get(sizes.most_common(1)[0][0], torch.bfloat16)


class GgufSource(WeightSource):
    def __init__(self, checkpoint: GgufCheckpoint, packer: Packer) -> None:
        self.name, self._packer = checkpoint.name, packer
        self._file, self._config = checkpoint.file, checkpoint.config
        architecture = self._file.architecture
        self._conventions = CONVENTIONS.get(architecture, Conventions())
        self._names = get_tensor_name_map(_ARCHITECTURES[architecture], 1)

    def matrix(self, outputs: Mapping[str, int], inputs: int) -> Matrix:
        weights = [self._linear(name, count, inputs) for name, count in outputs.items()]
        bias = None
        if any(self._stored_name(f"{name}.bias") in self._file.tensors for name in outputs):
            bias = torch.cat([self._bias(name, count) for name, count in outputs.items()])
        return self._packer.linear(next(iter(outputs)), concatenate(weights), bias)

    def experts(self, weights: ExpertWeights) -> Iterator[Matrix]:
        at = f"blk.{weights.name.split('.')[1]}.ffn_"
        kinds = (
            [["down"]] if weights.name.endswith(_DOWN) else [["gate_up"], ["gate", "up"], ["up"]]
        )
        there = (each for each in kinds if f"{at}{each[0]}_exps.weight" in self._file.tensors)
        names = [f"{at}{kind}_exps" for kind in next(there, kinds[-1])]
        count, outputs, inputs = weights.count, weights.outputs // len(names), weights.inputs
        stacks = [self._weight(f"{name}.weight", count, outputs, inputs) for name in names]
        biases = None
        if f"{names[0]}.bias" in self._file.tensors:
            biases = torch.cat([self._floats(f"{name}.bias", count, outputs) for name in names], 1)
        for expert in range(count):
            own = [_rows(stack, expert * outputs, outputs) for stack in stacks]
            bias = None if biases is None else biases[expert]
            yield self._packer.linear(weights.name, concatenate(own), bias)

    def dense(self, name: str, outputs: int, inputs: int) -> Tensor:
        return dequantised(self._linear(name, outputs, inputs))

    def vector(self, name: str, *shape: int) -> Tensor:
        values = self._floats(self._stored_name(name), *shape)
        if name.endswith("norm.weight"):
            values -= self._conventions.norm_offset
        return values.to(self._packer.device)

    def table(self, name: str, rows: int, columns: int) -> Matrix:
        stored = self._stored_name(f"{name}.weight")
        count = self._weight(stored).shape[0]
        return self._packer.table(_rows(self._weight(stored, count, columns), 0, count), rows)

    def has_table(self, name: str) -> bool:
        return self._stored_name(f"{name}.weight") in self._file.tensors

    def equal_tables(self, first: str, second: str) -> bool:
        return False  # a tied model's file has one

    def _linear(self, name: str, outputs: int, inputs: int) -> Weight:
        stored = self._weight(self._stored_name(f"{name}.weight"), outputs, inputs)
        return self._in_own_order(name, _rows(stored, 0, outputs))

    def _bias(self, name: str, outputs: int) -> Tensor:
        if (stored := self._stored_name(f"{name}.bias")) not in self._file.tensors:
            return torch.zeros(outputs)
        return dequantised(self._in_own_order(name, self._floats(stored, outputs)))

    def _in_own_order(self, name: str, rows: Weight) -> Weight:
        field = _ROTATED.get(name.rpartition(".")[2])
        if not (field and self._conventions.pairs_neighbours):
            return rows
        return rows[torch.arange(len(rows)).view(getattr(self._config, field), -1, 2).mT.flatten()]

    def _floats(self, stored: str, *shape: int) -> Tensor:
        """The file leaves out dimensions of one."""
        tensor = self._weight(stored, *shape)
        rows = _rows(tensor, 0, tensor.size // tensor.row_bytes)
        return dequantised(rows).float().view(shape)

    def _weight(self, stored: str, *shape: int) -> StoredTensor:
        if (tensor := self._file.tensors.get(stored)) is None:
            raise ModelError(f"model {self.name!r} lacks the tensor {stored}")
        if shape and [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise ModelError(
                f"model {self.name!r}: {stored} has the shape {tensor.shape}, but its keys imply "
                f"{shape}"
            )
        return tensor

    def _stored_name(self, name: str) -> str:
        if found := _IN_LAYER.fullmatch(name):
            layer, module, ending = found.groups("")
            mapped = self._names.get_name(f"model.layers.0.{module}") or f"blk.0.{module}"
            return f"blk.{layer}.{self._conventions.names.get(module, mapped[6:])}{ending}"
        full = name if name.startswith(OUTPUT_LAYER) else f"model.{name}"
        return self._names.get_name(full, (".weight", ".bias")) or name


def _rows(tensor: StoredTensor, first: int, count: int) -> Weight:
    """Floats are read now, and codes when they are packed."""

    def read(rows: Tensor) -> Codes | Tensor:
        low, high = int(rows.min()), int(rows.max())
        data = np.frombuffer(tensor.rows(first + low, high + 1 - low), np.uint8)
        chosen = data.reshape(high + 1 - low, -1)[rows.numpy() - low]
        return _checked(decode(tensor.type, torch.from_numpy(chosen)), tensor)

    if tensor.type in FLOATS:
        return torch.frombuffer(
            bytearray(tensor.rows(first, count)), dtype=FLOATS[tensor.type]
        ).view(count, -1)
    return Quantised.of(read, count, tensor.shape[-1])


def _checked(rows: Codes | Tensor, tensor: StoredTensor) -> Codes | Tensor:
    factors = (*rows.scales, *rows.offsets) if isinstance(rows, Codes) else ()
    if not all(factor.values.float().isfinite().all() for factor in factors):
        raise ModelError(
            f"{tensor.part.name} is damaged: the tensor at byte {tensor.offset:,} has scales that "
            "are not finite"
        )
    return rows
