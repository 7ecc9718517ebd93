"""Small operations that join the larger ones. Each output depends on its own inputs alone."""

from abc import ABC, abstractmethod

from torch import Tensor


class ElementwiseKernels(ABC):
    @abstractmethod
    def add_scaled(
        self, x: Tensor, x_scale: float, out: Tensor, y: Tensor | None = None, y_scale: float = 1.0
    ) -> None:
        """out = x * x_scale + y * y_scale. `out` may be either input."""

    @abstractmethod
    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """In place, in float32: cap * tanh(logits / cap)."""

    @abstractmethod
    def copy_heads(self, x: Tensor, out: Tensor) -> None:
        """Both are `[tokens, heads, size]`, with any gaps between heads."""

    @abstractmethod
    def gate_heads(self, gates: Tensor, out: Tensor) -> None:
        """out *= sigmoid(gates), both laid out as for `copy_heads`."""
