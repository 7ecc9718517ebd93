"""Reads safetensors one matrix at a time, so that two copies of a model are never held."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ....kernels.linear import Matrix
from ....kernels.quantised import Weight, concatenate, dequantised
from ..checkpoint import Checkpoint, ModelError
from ..checkpoint.headers import TensorHeader, main_dtype, read_headers
from .packer import Packer, PackingSource
from .schemes import CODES, read_quantised
from .schemes.stored import StoredLinear
from .source import OUTPUT_LAYER, ExpertWeights, Rows

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class SafetensorsFiles:
    """A checkpoint's tensors as they are stored, whole or sharded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self.files: dict[str, Path] = {}  # the file that holds each tensor
        self._headers: dict[str, TensorHeader] = {}
        for shard in checkpoint.weight_files:
            headers = read_headers(shard)
            self.files |= dict.fromkeys(headers, shard)
            self._headers.update(headers)

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def find(self, name: str) -> Tensor | None:
        """Return a tensor, or None if there is none of that name.

        Each read maps the file anew, so a tensor's pages are released when the tensor is.
        """
        if name not in self:
            return None
        with safe_open(self.files[name], "pt") as tensors:
            return tensors.get_tensor(name)

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        """Return a float tensor. Raises `ModelError` if it is missing, quantised or misshapen."""
        if (tensor := self.find(name)) is None:
            raise ModelError(f"model {self.name!r} lacks the tensor {name}")
        if tensor.dtype not in (*DTYPES.values(), torch.float64):
            raise ModelError(
                f"model {self.name!r} stores {name} as {tensor.dtype}; supported there: "
                f"{', '.join(DTYPES)}"
            )
        if shape is not None and tensor.shape != tuple(shape):
            raise ModelError(
                f"model {self.name!r}: {name} has the shape {tuple(tensor.shape)}, "
                f"but its config implies {tuple(shape)}"
            )
        return tensor

    def weight_dtype(self, setting: str = "auto") -> torch.dtype:
        """Return the type that `setting` names. For `auto`, it is that of the word embeddings."""
        if setting != "auto":
            return getattr(torch, setting)
        stored = main_dtype(self._headers)
        if stored not in DTYPES:
            raise ModelError(
                f"model {self.name!r} stores {stored} weights; supported are {', '.join(DTYPES)}"
            )
        return DTYPES[stored]


class SafetensorsSource(PackingSource):
    """The weights of a safetensors checkpoint, quantised or not."""

    def __init__(self, checkpoint: Checkpoint, packer: Packer, embedding: str) -> None:
        """Find the decoder, which a multimodal model nests, by the name of its `embedding`."""
        self.name = checkpoint.name
        self._packer = packer
        self._files = SafetensorsFiles(checkpoint)
        self._checkpoint = checkpoint
        self._prefix = decoder_prefix(self._files.files, embedding, usual="model.")
        self._output_prefix = decoder_prefix(self._files.files, OUTPUT_LAYER, usual="")

    def matrix(self, outputs: Mapping[str, int], inputs: int, rows: Rows = None) -> Matrix:
        weights = [self._linear(name, count, inputs) for name, count in outputs.items()]
        bias = None
        if any(self._has(f"{name}.bias") for name in outputs):
            bias = torch.cat([self._bias(name, count) for name, count in outputs.items()])
        return self._packer.linear(next(iter(outputs)), concatenate(weights, rows), bias, rows)

    def experts(self, weights: ExpertWeights, rows: Rows = None) -> Iterator[Matrix]:
        name = weights.name
        count = weights.count
        outputs = weights.outputs
        inputs = weights.inputs
        if weights.parts and not self._has(name):
            yield from (
                self.matrix(weights.unstacked(expert), inputs, rows) for expert in range(count)
            )
            return
        if weights.interleaved:
            gates_first = torch.arange(outputs).view(-1, 2).T.flatten()
            rows = gates_first if rows is None else gates_first[rows]
        selected = slice(None) if rows is None else rows
        biases = self._tensor(f"{name}_bias", count, outputs) if self._has(f"{name}_bias") else None
        for expert in range(count):
            bias = None if biases is None else biases[expert, selected]
            yield self._packer.linear(name, self._stacked(weights, expert)[selected], bias)

    def dense(self, name: str, outputs: int, inputs: int, rows: Rows = None) -> Tensor:
        return dequantised(concatenate([self._linear(name, outputs, inputs)], rows))

    def vector(self, name: str, *shape: int) -> Tensor:
        return self._tensor(name, *shape).to(self._packer.device, torch.float32, copy=True)

    def table(self, name: str, tokens: range, columns: int) -> Matrix:
        stored = self._table(name, columns)
        return self._packer.table(stored[tokens.start : tokens.stop], len(tokens))

    def has_table(self, name: str) -> bool:
        return any(self._has(f"{name}.{codes}") for codes in CODES)

    def equal_tables(self, first: str, second: str) -> bool:
        first_table = self._find(first, "weight")
        second_table = self._find(second, "weight")
        if first_table is None or second_table is None:
            return False
        return first_table.dtype == second_table.dtype and torch.equal(first_table, second_table)

    def _linear(self, name: str, outputs: int, inputs: int) -> Weight:
        weight = self._quantised(name, partial(self._find, name), outputs, inputs)
        return self._tensor(f"{name}.weight", outputs, inputs) if weight is None else weight

    def _table(self, name: str, columns: int) -> Weight:
        if (weight := self._find(name, "weight")) is None:
            return self._linear(name, self._checkpoint.config.get_text_config().vocab_size, columns)
        return self._linear(name, len(weight), columns)

    def _stacked(self, weights: ExpertWeights, expert: int) -> Weight:
        """Return one expert's weight from a stack of all experts.

        The stack's name takes the place of `weight` in the names of its scales. If the stack is
        transposed, so are they.
        """
        name = weights.name
        outputs = weights.outputs
        inputs = weights.inputs
        stack = self._files.find(self._stored_name(name))
        fits_transposed = stack is not None and stack.shape[1:] == (inputs, outputs)
        transposed = fits_transposed and (weights.transposed or inputs != outputs)

        def find(part: str) -> Tensor | None:
            tensor = self._files.find(self._stored_name(name + part.removeprefix("weight")))
            if tensor is None or tensor.shape[:1] != (weights.count,):
                return None
            return tensor[expert].T if transposed and tensor.ndim == 3 else tensor[expert]

        if (weight := self._quantised(name, find, outputs, inputs)) is not None:
            return weight
        if transposed:
            return self._tensor(name, weights.count, inputs, outputs)[expert].T
        return self._tensor(name, weights.count, outputs, inputs)[expert]

    def _quantised(
        self, name: str, find: Callable[[str], Tensor | None], outputs: int, inputs: int
    ) -> Weight | None:
        title = f"model {self.name!r}: {name}"
        declared = self._checkpoint.quantisation
        return read_quantised(StoredLinear(title, find, outputs, inputs, declared))

    def _find(self, name: str, part: str) -> Tensor | None:
        return self._files.find(self._stored_name(f"{name}.{part}"))

    def _bias(self, name: str, size: int) -> Tensor:
        name += ".bias"
        return self._tensor(name, size) if self._has(name) else torch.zeros(size)

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return self._files.tensor(self._stored_name(name), shape)

    def _has(self, name: str) -> bool:
        return self._stored_name(name) in self._files

    def _stored_name(self, name: str) -> str:
        return (self._output_prefix if name.startswith(OUTPUT_LAYER) else self._prefix) + name


def decoder_prefix(names: Collection[str], table: str, usual: str) -> str:
    """Return what precedes the name of the decoder's `table` among these tensor names."""
    endings = [f"{table}.{codes}" for codes in CODES]
    prefixes = [name.removesuffix(end) for end in endings for name in names if name.endswith(end)]
    # "mtp." is a drafting head, which may have a table of its own.
    candidates = [prefix for prefix in prefixes if prefix != "mtp."]
    return min(candidates, key=len, default=usual)


def tensor_names(checkpoint: Checkpoint) -> set[str]:
    """Return all tensor names, from the files' headers or, if not downloaded, from the hub."""
    return set(checkpoint.tensor_headers())
