"""Hands weights to the back end, quantising them on the way if the settings ask for that."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from ....kernels.interface import Kernels
from ....kernels.linear import Matrix
from ....kernels.quantised import Codes, Quantised, Weight, concatenate
from .source import Rows

AT_LOAD = ("q8_0", "q4_0")

_GROUP = 32
_ROUTER = re.compile(r".*\.(gate|router(\.\w+)?|shared_expert_gate)")  # small, and it decides much


@dataclass(frozen=True)
class Packer:
    kernels: Kernels
    quantization: str | None = None  # one of AT_LOAD. What is quantised already stays as it is.

    @property
    def device(self) -> torch.device:
        return self.kernels.device

    def linear(self, name: str, weight: Weight, bias: Tensor | None, rows: Rows = None) -> Matrix:
        """`weight` has only the `rows`, and `bias` is whole."""
        bias = bias if bias is None or rows is None else bias[rows]
        kind = None if _ROUTER.fullmatch(name) else self.quantization
        return self.kernels.pack(_quantised(weight, kind), bias)

    def table(self, weight: Weight, rows: int) -> Matrix:
        """Padded to `rows`. The logits suffer most from rounding, so it keeps 8 bits."""
        weight = _quantised(weight, self.quantization and "q8_0")
        if missing := rows - len(weight):
            weight = concatenate([weight, torch.zeros(missing, weight.shape[1], dtype=torch.half)])
        return self.kernels.pack(weight)


def _quantised(weight: Weight, kind: str | None) -> Weight:
    if kind is None or not isinstance(weight, Tensor) or weight.shape[1] % _GROUP:
        return weight
    from gguf import GGMLQuantizationType, quantize  # most models need none of this

    from .gguf.blocks import decode

    def read(rows: Tensor) -> Codes | Tensor:
        blocks = quantize(weight[rows].float().numpy(), GGMLQuantizationType[kind.upper()])
        return decode(kind.upper(), torch.from_numpy(blocks))

    return Quantised.of(read, *weight.shape)
