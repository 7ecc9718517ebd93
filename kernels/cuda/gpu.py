"""Everything that needs a driver. Tests replace this class with one that runs on the host."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cupy
import torch
from torch import Tensor

from ..choice import BackendUnavailable


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    launches: Callable[[], None]  # keeps alive the tensors whose addresses the graph holds

    def __call__(self) -> None:
        self.graph.replay()


class Gpu:
    """torch's current device. All work goes to torch's current stream, and none is awaited."""

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        if properties.major < 8:
            raise BackendUnavailable(
                f"{properties.name} has compute capability {properties.major}.{properties.minor}, "
                "and the CUDA back end needs 8.0 or later; set device to 'cpu'"
            )
        self.processors: int = properties.multi_processor_count
        self._capture_stream = torch.cuda.Stream(self.device)
        self._first_graph: torch.cuda.CUDAGraph | None = None

    def address(self, tensor: Tensor) -> int:
        return tensor.data_ptr()

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Memory for one operation. A graph takes it from its own pool, where it never moves."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def load(self, source: str, name: str) -> Any:
        kernel = cupy.RawKernel(source, name)  # kernels of one source share a module
        kernel.compile()
        return kernel

    def launch(self, kernel: Any, grid: tuple[int, ...], threads: int, arguments: tuple) -> None:
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream(self.device)):
            kernel(grid, (threads,), arguments)

    def launch_triton(self, kernel: Any, grid: tuple[int, ...], *values: Any, **fixed: Any) -> None:
        kernel[grid](*values, **fixed)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        if out.dtype != x.dtype:
            torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
            if bias is not None:
                out.add_(bias)
        elif bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        # Compilers, and cuBLAS for each stream, set up on first use, which a capture forbids.
        self._capture_stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._capture_stream):
            launches()

        # Graphs hold only scratch and never overlap, so they share a pool. torch retires a pool
        # with its last graph, which is why the first is kept.
        graph = torch.cuda.CUDAGraph()
        pool = None if self._first_graph is None else self._first_graph.pool()
        collects = gc.isenabled()
        gc.disable()  # freeing another graph would break this capture
        try:
            with torch.cuda.graph(graph, pool, self._capture_stream, "thread_local"):
                launches()
        finally:
            if collects:
                gc.enable()
        if self._first_graph is None:
            self._first_graph = graph
        return Replay(graph, launches)
