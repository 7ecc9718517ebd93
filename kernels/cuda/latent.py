"""A product for each head, in one launch."""

from torch import Tensor

from ..experts import Stack
from ..latent import LatentKernels
from . import matmul
from .gpu import Gpu


class CudaLatent(LatentKernels):
    gpu: Gpu
    batch_invariant: bool

    def linear_heads(self, x: Tensor, matrices: Stack, out: Tensor) -> None:
        if not len(x):
            return
        if self.batch_invariant:
            matmul.linear_heads(self.gpu, x, matrices, out)
        else:
            self.gpu.multiply_batch(x.transpose(0, 1), matrices.data.mT, out.transpose(0, 1))
