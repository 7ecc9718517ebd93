"""The interface through which layers read a checkpoint, whatever its file format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.linear import Matrix
from .input_shards import IndivisibleInputs

OUTPUT_LAYER = "lm_head"

Rows = Tensor | None  # the outputs that one rank holds, ascending, or None for all


@dataclass(frozen=True)
class ExpertWeights:
    """One linear layer of all of a layer's experts, stored stacked or as a tensor for each."""

    name: str  # the stack's name; it is [count, outputs, inputs], and its biases add `_bias`
    count: int
    outputs: int
    inputs: int
    # If not stacked, the names of the tensors that make up one expert's outputs.
    parts: tuple[str, ...] = ()
    # Whether the stack is [count, inputs, outputs]. The shape shows this too, unless the matrices
    # are square.
    transposed: bool = False
    # Whether gate and up outputs alternate, instead of the gate coming first.
    interleaved: bool = False

    def unstacked(self, expert: int) -> dict[str, int]:
        """Return the names and output sizes of one expert's tensors, for `WeightSource.matrix`."""
        prefix = self.name.rpartition(".")[0]
        return {f"{prefix}.{expert}.{part}": self.outputs // len(self.parts) for part in self.parts}


class WeightSource(ABC):
    """A checkpoint's weights, by transformers' names within the decoder: `layers.0.mlp.up_proj`.

    Matrices come packed for the back end, so no layer knows how they were stored. A weight that is
    missing, or has another shape than the one asked for, raises `ModelError`. Given `rows`, a
    source reads and returns only those.
    """

    name: str  # the model's name

    def by_inputs(self, rank: Rank) -> "WeightSource":
        """Return a source whose `matrix` and `experts` hold only one rank's shard of the inputs.

        Only the first rank gets the biases. This call or those raise `IndivisibleInputs`, on every
        rank alike, if the weights cannot be cut that way.
        """
        raise IndivisibleInputs

    @abstractmethod
    def matrix(self, outputs: Mapping[str, int], inputs: int, rows: Rows = None) -> Matrix:
        """Return the named linear layers fused into one matrix, with any biases that they have."""

    @abstractmethod
    def experts(self, weights: ExpertWeights, rows: Rows = None) -> Iterator[Matrix]:
        """Yield each expert's matrix, with any gate's outputs first, reading one at a time."""

    @abstractmethod
    def dense(self, name: str, outputs: int, inputs: int, rows: Rows = None) -> Tensor:
        """Return a linear layer's weight as floats on the host, for a layer that rearranges it."""

    @abstractmethod
    def vector(self, name: str, *shape: int) -> Tensor:
        """Return a small tensor in float32, on the device."""

    @abstractmethod
    def table(self, name: str, tokens: range, columns: int) -> Matrix:
        """Return an embedding table's rows for `tokens`, with zeros for any that it lacks."""

    @abstractmethod
    def has_table(self, name: str) -> bool:
        """Return whether the checkpoint stores this embedding table."""

    @abstractmethod
    def equal_tables(self, first: str, second: str) -> bool:
        """Return whether two stored tables are equal, so that one can serve as both."""
