"""Hands weights to the back end, quantising them on the way if the settings ask for that."""

import re
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.interface import Kernels
from ....kernels.linear import Matrix
from ....kernels.quantised import Codes, Quantised, Weight, concatenate
from .input_shards import input_shard
from .source import Rows, WeightSource

AT_LOAD = ("q8_0", "q4_0")  # the types that weights can be quantised to while they load

_GROUP = 32  # the weights in a block of either type
# Routers are never quantised: they are small, and a rounding error changes which experts run.
_ROUTER = re.compile(r".*\.(gate|router(\.\w+)?|shared_expert_gate)")


@dataclass(frozen=True)
class Packer:
    """Packs weights into a back end's layout."""

    kernels: Kernels
    # One of AT_LOAD, or None. Weights that are already quantised stay as they are.
    quantization: str | None = None
    inputs_of: Rank | None = None  # if set, linear layers keep only this rank's shard of the inputs

    @property
    def device(self) -> torch.device:
        return self.kernels.device

    def linear(self, name: str, weight: Weight, bias: Tensor | None, rows: Rows = None) -> Matrix:
        """Pack a linear layer. `weight` already has only the `rows`, while `bias` is whole."""
        if bias is not None and rows is not None:
            bias = bias[rows]
        kind = None if _ROUTER.fullmatch(name) else self.quantization
        weight = _quantised(weight, kind)
        if rank := self.inputs_of:
            weight = input_shard(weight, rank)
            bias = None if rank.index else bias
        return self.kernels.pack(weight, bias)

    def table(self, weight: Weight, rows: int) -> Matrix:
        """Pack an embedding table, padded with zeros to `rows` rows.

        Logits suffer most from rounding, so a table is never quantised below 8 bits.
        """
        weight = _quantised(weight, "q8_0" if self.quantization else None)
        missing = rows - len(weight)
        if missing:
            dtype = weight.dtype if isinstance(weight, Tensor) else torch.half
            weight = concatenate([weight, torch.zeros(missing, weight.shape[1], dtype=dtype)])
        return self.kernels.pack(weight)


class PackingSource(WeightSource):
    """A source that reads a checkpoint's files, and hands every matrix to a `Packer`."""

    _packer: Packer

    def by_inputs(self, rank: Rank) -> Self:
        source = copy(self)
        source._packer = replace(self._packer, inputs_of=rank)
        return source


def _quantised(weight: Weight, kind: str | None) -> Weight:
    if kind is None or not isinstance(weight, Tensor) or weight.shape[1] % _GROUP:
        return weight
    # Imported late, since most models never need it.
    from gguf import GGMLQuantizationType, quantize

    from .gguf.blocks import decode

    def read(rows: Tensor) -> Codes | Tensor:
        blocks = quantize(weight[rows].float().numpy(), GGMLQuantizationType[kind.upper()])
        return decode(kind.upper(), torch.from_numpy(blocks))

    return Quantised.of(read, *weight.shape)
