"""The packed weights of linear layers, and the activation functions that follow them."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

# The native kernels number the activations in this order. With "identity", a gated activation is a
# plain product; experts cannot have it.
Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "identity"]


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight, in the layout of the back end that packed it."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape, one for each expert or head, as `Kernels.stack` laid them out."""

    matrices: tuple[Matrix, ...]
    data: Tensor  # lets a kernel find a matrix by index: a table of pointers, or the weights
    bias: Tensor | None = None
