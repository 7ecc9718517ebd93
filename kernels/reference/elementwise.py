"""The operations of `elementwise.py` in torch."""

from torch import Tensor

from ..elementwise import ElementwiseKernels


class ReferenceElementwise(ElementwiseKernels):
    def add_scaled(
        self, x: Tensor, x_scale: float, out: Tensor, y: Tensor | None = None, y_scale: float = 1.0
    ) -> None:
        out.copy_(x * x_scale if y is None else x * x_scale + y * y_scale)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def copy_heads(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def gate_heads(self, gates: Tensor, out: Tensor) -> None:
        out.mul_(gates.sigmoid())
