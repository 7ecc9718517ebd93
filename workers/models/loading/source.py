"""What a layer may ask of a checkpoint, whatever its file format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

from ....kernels.interface import Matrix

OUTPUT_LAYER = "lm_head"


class WeightSource(ABC):
    """Names are transformers', from the decoder down, as in `layers.0.mlp.up_proj`.

    Matrices come packed for the back end, so no layer knows how they were stored. A weight that is
    missing, or has another shape than the one asked for, raises `ModelError`.
    """

    name: str  # of the model

    @abstractmethod
    def matrix(self, outputs: Mapping[str, int], inputs: int) -> Matrix:
        """The named linear layers as one, their outputs in order, with any biases they have."""

    @abstractmethod
    def vector(self, name: str, size: int) -> Tensor:
        """In float32, on the device."""

    @abstractmethod
    def table(self, name: str, rows: int, columns: int) -> Matrix:
        """A row for each token, cut or padded with zeros to `rows`."""

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    @abstractmethod
    def equal_tables(self, first: str, second: str) -> bool: ...
