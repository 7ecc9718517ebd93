"""RMSNorm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..loading.source import WeightSource
from .base import Forward, Module, Shapes, Workspace


@dataclass
class RmsNorm(Module):
    """A root-mean-square norm with a learned weight."""

    name: str
    size: int
    eps: float
    offset: float = 0.0  # added to the stored weight
    scale: float = 1.0  # multiplies the output

    def weight_shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.size,)}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        self.weight = (source.vector(f"{self.name}.weight", self.size) + self.offset) * self.scale

    def run(self, x: Tensor, forward: Forward) -> None:
        """Normalize `x` in place."""
        forward.kernels.rms_norm(x, self.weight, self.eps, x)

    def read_residual(self, forward: Forward) -> Tensor:
        """Add any pending output to the residual, and return its norm in `forward.hidden`."""
        x = forward.hidden
        residual = forward.residual
        if forward.residual_pending:
            forward.kernels.rms_norm(x, self.weight, self.eps, x, residual)
        else:
            forward.kernels.rms_norm(residual, self.weight, self.eps, x)
        forward.residual_pending = False
        return x


class UnweightedNorm(RmsNorm):
    """An RMSNorm whose weight is all ones, so it reads nothing from the checkpoint."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__("", size, eps)

    def weight_shapes(self) -> Shapes:
        return {}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        self.weight = workspace.shared(("ones", self.size), lambda: torch.ones(self.size))
