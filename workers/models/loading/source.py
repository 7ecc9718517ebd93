"""What a layer may ask of a checkpoint, whatever its file format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from ....kernels.linear import Matrix

OUTPUT_LAYER = "lm_head"

Rows = Tensor | None  # the outputs that one rank holds, ascending, or None for all


@dataclass(frozen=True)
class ExpertWeights:
    """The same linear layer of each of a layer's experts, stored stacked or as a tensor each."""

    name: str  # of the stack, [count, outputs, inputs]. Any biases add `_bias` to it.
    count: int
    outputs: int
    inputs: int
    parts: tuple[str, ...] = ()  # unstacked, the linear layers that share an expert's outputs
    transposed: bool = False  # the stack is [count, inputs, outputs], which a square cannot show
    interleaved: bool = False  # the stack has the gate in its even outputs, and not first

    def unstacked(self, expert: int) -> dict[str, int]:
        """As `WeightSource.matrix` takes them: they lie beside the stack, under each one's id."""
        at = self.name.rpartition(".")[0]
        return {f"{at}.{expert}.{part}": self.outputs // len(self.parts) for part in self.parts}


class WeightSource(ABC):
    """Names are transformers', from the decoder down, as in `layers.0.mlp.up_proj`.

    Matrices come packed for the back end, so no layer knows how they were stored. A weight that is
    missing, or has another shape than the one asked for, raises `ModelError`. Given `rows`, a
    source reads and returns only those.
    """

    name: str  # of the model

    @abstractmethod
    def matrix(self, outputs: Mapping[str, int], inputs: int, rows: Rows = None) -> Matrix:
        """The named linear layers as one, their outputs in order, with any biases they have."""

    @abstractmethod
    def experts(self, weights: ExpertWeights, rows: Rows = None) -> Iterator[Matrix]:
        """Each expert's matrix in turn, with a gate's outputs first. One is read at a time."""

    @abstractmethod
    def dense(self, name: str, outputs: int, inputs: int, rows: Rows = None) -> Tensor:
        """A linear layer's weight as floats on the host, for a layer that rearranges it."""

    @abstractmethod
    def vector(self, name: str, *shape: int) -> Tensor:
        """In float32, on the device."""

    @abstractmethod
    def table(self, name: str, tokens: range, columns: int) -> Matrix:
        """A row for each of `tokens`, with zeros for those that the checkpoint lacks."""

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    @abstractmethod
    def equal_tables(self, first: str, second: str) -> bool: ...
