"""Reads safetensors one matrix at a time, so that two copies of a model are never held."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ....kernels.interface import Kernels, Matrix
from ..checkpoint import Checkpoint, ModelError
from .source import OUTPUT_LAYER, ExpertWeights, WeightSource

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class SafetensorsFiles:
    """A checkpoint's tensors as they are stored, whole or sharded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self.files: dict[str, Path] = {}  # the file that holds each tensor
        for shard in checkpoint.weight_files:
            try:
                with safe_open(shard, "pt") as tensors:
                    self.files |= dict.fromkeys(tensors.keys(), shard)
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot read {shard}: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        """Each read maps the file anew, so a tensor's pages go when the tensor does."""
        if name not in self:
            raise ModelError(f"model {self.name!r} lacks the tensor {name}")
        with safe_open(self.files[name], "pt") as tensors:
            tensor = tensors.get_tensor(name)
        if shape is not None and tensor.shape != tuple(shape):
            raise ModelError(
                f"model {self.name!r}: {name} has the shape {tuple(tensor.shape)}, "
                f"but its config implies {tuple(shape)}"
            )
        return tensor

    def weight_dtype(self, setting: str = "auto") -> torch.dtype:
        """For `auto`, the type in which the checkpoint stores its word embeddings."""
        if setting != "auto":
            return getattr(torch, setting)
        tables = ("embed_tokens", "word_embeddings", "backbone.embeddings")
        names = [name for name in self.files if any(table in name for table in tables)]
        name = (names or list(self.files))[0]
        with safe_open(self.files[name], "pt") as tensors:
            stored = tensors.get_slice(name).get_dtype()
        if stored not in DTYPES:
            raise ModelError(
                f"model {self.name!r} stores {stored} weights; supported are {', '.join(DTYPES)}"
            )
        return DTYPES[stored]


class SafetensorsSource(WeightSource):
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, embedding: str) -> None:
        """A multimodal model nests its decoder, which is found by the name of its `embedding`."""
        self.name, self._kernels = checkpoint.name, kernels
        self._files = SafetensorsFiles(checkpoint)
        self._prefix = self._prefix_of(embedding, usual="model.")
        self._output_prefix = self._prefix_of(OUTPUT_LAYER, usual="")

    def matrix(self, outputs: Mapping[str, int], inputs: int) -> Matrix:
        weights = [self._tensor(f"{name}.weight", count, inputs) for name, count in outputs.items()]
        bias = None
        if any(self._has(f"{name}.bias") for name in outputs):
            bias = torch.cat([self._bias(name, count) for name, count in outputs.items()])
        return self._kernels.pack(torch.cat(weights), bias)

    def experts(self, weights: ExpertWeights) -> Iterator[Matrix]:
        name, count, outputs, inputs = weights.name, weights.count, weights.outputs, weights.inputs
        if weights.parts and not self._has(name):
            yield from (self.matrix(weights.unstacked(expert), inputs) for expert in range(count))
            return
        stored = self._files.tensor(self._stored_name(name)).shape
        transposed = weights.transposed or (stored[1:] == (inputs, outputs) and inputs != outputs)
        shape = (count, inputs, outputs) if transposed else (count, outputs, inputs)
        rows = torch.arange(outputs).view(-1, 2).T.flatten() if weights.interleaved else slice(None)
        biases = self._tensor(f"{name}_bias", count, outputs) if self._has(f"{name}_bias") else None
        for expert in range(count):
            weight = self._tensor(name, *shape)[expert]
            bias = None if biases is None else biases[expert, rows]
            yield self._kernels.pack((weight.T if transposed else weight)[rows], bias)

    def dense(self, name: str, outputs: int, inputs: int) -> Tensor:
        return self._tensor(f"{name}.weight", outputs, inputs)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self._tensor(name, *shape).to(self._kernels.device, torch.float32, copy=True)

    def table(self, name: str, rows: int, columns: int) -> Matrix:
        weight = self._tensor(f"{name}.weight", len(self._stored_table(name)), columns)[:rows]
        missing = rows - len(weight)
        return self._kernels.pack(F.pad(weight, (0, 0, 0, missing)) if missing else weight)

    def has_table(self, name: str) -> bool:
        return self._has(f"{name}.weight")

    def equal_tables(self, first: str, second: str) -> bool:
        return torch.equal(self._stored_table(first), self._stored_table(second))

    def _bias(self, name: str, size: int) -> Tensor:
        name += ".bias"
        return self._tensor(name, size) if self._has(name) else torch.zeros(size)

    def _stored_table(self, name: str) -> Tensor:
        return self._files.tensor(self._stored_name(f"{name}.weight"))

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return self._files.tensor(self._stored_name(name), shape)

    def _has(self, name: str) -> bool:
        return self._stored_name(name) in self._files

    def _stored_name(self, name: str) -> str:
        return (self._output_prefix if name.startswith(OUTPUT_LAYER) else self._prefix) + name

    def _prefix_of(self, table: str, usual: str) -> str:
        ending = f"{table}.weight"
        found = [name.removesuffix(ending) for name in self._files.files if name.endswith(ending)]
        own = [prefix for prefix in found if prefix != "mtp."]  # a head that drafts, never run
        return min(own, key=len, default=usual)
