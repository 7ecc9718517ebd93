"""Launches `csrc/elementwise.cpp`."""

from collections.abc import Callable

from torch import Tensor

from ..elementwise import ElementwiseKernels
from .arguments import by_head, rows


class CpuElementwise(ElementwiseKernels):
    _launch: Callable[..., None]

    def add_scaled(
        self, x: Tensor, x_scale: float, out: Tensor, y: Tensor | None = None, y_scale: float = 1.0
    ) -> None:
        tensors = (*rows(x), *rows(y), *rows(out))
        self._launch("add_scaled", *tensors, *x.shape, float(x_scale), float(y_scale))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._launch("soft_cap", *rows(logits), *logits.shape, float(cap))

    def copy_heads(self, x: Tensor, out: Tensor) -> None:
        self._launch("copy_heads", *by_head(x), *by_head(out), *x.shape)

    def gate_heads(self, gates: Tensor, out: Tensor) -> None:
        self._launch("gate_heads", *by_head(gates), *by_head(out), *gates.shape)
