"""A product for each head, as one batch in cuBLAS."""

from torch import Tensor

from ..experts import Stack
from ..latent import LatentKernels
from .gpu import Gpu


class CudaLatent(LatentKernels):
    gpu: Gpu

    def linear_heads(self, x: Tensor, matrices: Stack, out: Tensor) -> None:
        if len(x):
            self.gpu.multiply_batch(x.transpose(0, 1), matrices.data.mT, out.transpose(0, 1))
