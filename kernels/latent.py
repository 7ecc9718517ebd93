"""What latent attention needs besides the paged cache."""

from abc import ABC, abstractmethod

from torch import Tensor

from .experts import Stack


class LatentKernels(ABC):
    @abstractmethod
    def linear_heads(self, x: Tensor, matrices: Stack, out: Tensor) -> None:
        """out[t, h] = x[t, h] @ matrices[h].T, with any gaps between heads.

        The matrices are not quantised, and have no bias.
        """
