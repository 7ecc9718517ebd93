"""Launches `csrc/linear_heads.cpp`."""

from collections.abc import Callable

from torch import Tensor

from ..experts import Stack
from ..latent import LatentKernels
from .arguments import by_head


class CpuLatent(LatentKernels):
    _launch: Callable[..., None]

    def linear_heads(self, x: Tensor, matrices: Stack, out: Tensor) -> None:
        self._launch("linear_heads", *by_head(x), *by_head(out), *x.shape[:2], matrices.data)
