"""The operations of `latent.py` in torch."""

from torch import Tensor

from ..experts import Stack
from ..latent import LatentKernels


class ReferenceLatent(LatentKernels):
    def linear_heads(self, x: Tensor, matrices: Stack, out: Tensor) -> None:
        for head, matrix in enumerate(matrices.matrices):
            out[:, head] = x[:, head] @ matrix.data.T
