"""Linear layers, with their adapters."""

from itertools import accumulate

from torch import Tensor

from ....kernels.interface import LoraBank
from ..loading.source import WeightSource
from .base import Forward, Module, Shapes, Workspace


class Linear(Module):
    """The linear layers of the module `at` that share an input, fused into one matrix."""

    def __init__(self, at: str, inputs: int, **outputs: int) -> None:
        self.inputs = inputs
        self.outputs = {f"{at}.{name}": count for name, count in outputs.items()}
        self.banks: dict[str, LoraBank] = {}  # by the same names
        self._columns = {
            name: slice(end - self.outputs[name], end)
            for name, end in zip(self.outputs, accumulate(outputs.values()), strict=True)
        }

    def weight_shapes(self) -> Shapes:
        return {f"{name}.weight": (count, self.inputs) for name, count in self.outputs.items()}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        self.matrix = source.matrix(self.outputs, self.inputs)

    def run(self, x: Tensor, out: Tensor, forward: Forward) -> None:
        forward.kernels.linear(x, self.matrix, out)
        if (slots := forward.batch.adapters) is not None:
            for name, bank in self.banks.items():
                forward.kernels.add_lora(x, bank, slots, out[:, self._columns[name]])
