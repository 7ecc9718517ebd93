"""Launches `elementwise.cu`."""

from abc import abstractmethod
from math import gcd

from torch import Tensor

from ..elementwise import ElementwiseKernels
from .raw import RawKernel

_THREADS = 128


class CudaElementwise(ElementwiseKernels):
    @abstractmethod
    def _layer_kernel(
        self, name: str, width: int, *tensors: Tensor | None
    ) -> tuple[RawKernel, int]: ...

    def add_scaled(
        self, x: Tensor, x_scale: float, out: Tensor, y: Tensor | None = None, y_scale: float = 1.0
    ) -> None:
        tokens, width = x.shape
        kernel, packs = self._layer_kernel("add_scaled", width, x, y, out)
        kernel(_grid(tokens, packs), _THREADS, x, x_scale, y, y_scale, out, width)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        rows, width = logits.shape
        kernel, _ = self._layer_kernel("soft_cap", 0)
        kernel(_grid(rows, width), _THREADS, logits, cap, width)

    def copy_heads(self, x: Tensor, out: Tensor) -> None:
        self._map_heads(x, out, gates=False)

    def gate_heads(self, gates: Tensor, out: Tensor) -> None:
        self._map_heads(gates, out, gates=True)

    def _map_heads(self, x: Tensor, out: Tensor, gates: bool) -> None:
        tokens, heads, size = x.shape
        aligned = gcd(size, x.stride(1), out.stride(1))
        kernel, packs = self._layer_kernel("map_heads", aligned, x, out)
        grid = _grid(tokens, heads * size // aligned * packs)
        kernel(grid, _THREADS, x, x.stride(1), out, out.stride(1), heads, size, gates)


def _grid(rows: int, threads: int) -> tuple[int, int]:
    return rows, -(-threads // _THREADS)
