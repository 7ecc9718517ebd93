"""Everything that needs a driver. Tests replace this class with one that runs on the host."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch
from torch import Tensor
from triton.testing import do_bench

from cuda.bindings import driver

from ..interface import BackendUnavailable
from .tuning import Tuner


@dataclass(frozen=True)
class GpuMemory:
    """The GPU's memory, as `Gpu.measure` found it."""

    total_bytes: int
    available_bytes: int  # free, or held by torch in this process
    peak_bytes: int  # the most that torch held in this process
    # How much more of the card is in use outside torch than when the `Gpu` was made. NCCL's buffers
    # are part of this, but so is whatever other processes have taken since.
    outside_bytes: int = 0


@dataclass(frozen=True)
class CudaGraph:
    """A captured graph. Calling it replays the graph."""

    graph: torch.cuda.CUDAGraph
    launches: Callable[[], None]  # keeps alive the tensors whose addresses the graph holds

    def __call__(self) -> None:
        self.graph.replay()


class Gpu:
    """Wraps torch's current device. All work is queued on the current stream, and not awaited.

    The current device belongs to a thread, and a new thread starts on card 0. CuPy and Triton use
    the current one, so each method that reaches them first makes this card current.
    """

    overlaps = False  # whether a kernel may start before the last has ended; see `overlap.py`

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        if properties.major < 8:
            raise BackendUnavailable(
                f"{properties.name} has compute capability {properties.major}.{properties.minor}, "
                "and the CUDA back end needs 8.0 or later; set device to 'cpu'"
            )
        # Where cuBLAS splits a sum, torch by default lets it add the parts in 16 bits.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        self.processors: int = properties.multi_processor_count
        # On these GPUs four warps share a matmul, and read its operands from 227 KiB of shared
        # memory.
        self.warp_groups: bool = properties.major in (9, 10)
        self.capability: tuple[int, int] = properties.major, properties.minor
        self.overlaps = properties.major >= 9
        self.tuner = Tuner(self.seconds, self.wait)
        self._capture_stream = torch.cuda.Stream(self.device)
        self._graphs: list[torch.cuda.CUDAGraph] = []  # kept together, since they share memory
        self._outside_at_start = self._outside_bytes()

    def driver(self) -> str:
        """Return the driver's CUDA version, and its release where the kernel shows that."""
        release = Path("/proc/driver/nvidia/version")
        version = f"CUDA {cupy.cuda.runtime.driverGetVersion()}"
        return f"{version}, {release.read_text().splitlines()[0]}" if release.exists() else version

    def address(self, tensor: Tensor) -> int:
        return tensor.data_ptr()

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocate a tensor. During a capture it comes from the graphs' pool, and never moves."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def load(self, source: str, name: str) -> Any:
        """Compile CUDA `source` with NVRTC, and return its kernel `name`."""
        self._make_current()
        kernel = cupy.RawKernel(source, name)  # kernels of one source share a module
        kernel.compile()
        return kernel

    def launch(self, kernel: Any, grid: tuple[int, ...], threads: int, arguments: tuple) -> None:
        """Launch a kernel that `load` returned, with `threads` threads in each block."""
        self._make_current()
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream(self.device)):
            kernel(grid, (threads,), arguments)

    def launch_early(
        self, kernel: Any, grid: tuple[int, ...], threads: int, arguments: tuple
    ) -> None:
        """Like `launch`, for a kernel that awaits its inputs. CuPy cannot ask for that."""
        self._make_current()
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.hStream = driver.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        config.attrs, config.numAttrs = [early], 1
        # The driver takes an array with the address of each argument's value.
        values = np.frombuffer(b"".join([argument.tobytes() for argument in arguments]), np.uint8)
        sizes = [argument.nbytes for argument in arguments[:-1]]
        addresses = np.fromiter(accumulate(sizes, initial=values.ctypes.data), np.uint64)
        [status] = driver.cuLaunchKernelEx(config, kernel.kernel.ptr, addresses.ctypes.data, 0)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"launching {kernel.name} failed with {status.name}")

    def launch_triton(self, kernel: Any, grid: tuple[int, ...], *values: Any, **fixed: Any) -> None:
        self._make_current()
        if self.overlaps and "OVERLAP" in kernel.arg_names:
            fixed |= {"OVERLAP": True, "launch_pdl": True}
        kernel[grid](*values, **fixed)

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        """out = x @ weight.T + bias, with cuBLAS. `out` may be float32 when `x` is not."""
        if out.dtype != x.dtype:
            torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
            if bias is not None:
                out.add_(bias)
        elif bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)

    def scaled_matmul(
        self,
        x: Tensor,
        x_scales: Tensor,
        weight: Tensor,
        weight_scales: Tensor,
        bias: Tensor | None,
        out: Tensor,
    ) -> None:
        """Do `matmul` on FP8 operands, which have scales `[rows, 1]` or for blocks of 128 inputs.

        The weight's block scales are for 128 outputs each, and torch wants those of `x` by column.
        """
        by_row = x_scales.shape[1] == 1
        torch._scaled_mm(
            *(x, weight.T, x_scales, weight_scales.T),
            bias=bias if by_row else None,
            out_dtype=out.dtype,
            use_fast_accum=by_row,
            out=out,
        )
        if bias is not None and not by_row:
            out.add_(bias)

    def batched_matmul(self, x: Tensor, weights: Tensor, out: Tensor) -> None:
        torch.bmm(x, weights, out=out)

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Run `launches` once to warm up, then capture them and return the CUDA graph."""
        # Graphs hold only scratch and never overlap, so they share a pool.
        graph = self._captured(launches, self._graphs[0].pool() if self._graphs else None)
        self._graphs.append(graph)
        return CudaGraph(graph, launches)

    def seconds(self, launches: Callable[[], None]) -> float:
        """Return the median time of `launches` in a graph, with a cold L2 cache."""
        graph = self._captured(launches, None)
        return float(do_bench(graph.replay, warmup=1, rep=4, return_mode="median")) / 1000

    def wait(self) -> None:
        """Wait for all queued work. After a kernel's fault, this raises for good."""
        torch.cuda.synchronize(self.device)

    def _captured(self, launches: Callable[[], None], pool: Any) -> torch.cuda.CUDAGraph:
        self._make_current()
        # Compilers, and cuBLAS for each stream, set up on first use, which a capture forbids.
        self._capture_stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._capture_stream):
            launches()

        graph = torch.cuda.CUDAGraph()
        collects = gc.isenabled()
        gc.disable()  # a finaliser that calls the driver would break the capture
        try:
            with torch.cuda.graph(
                graph, pool=pool, stream=self._capture_stream, capture_error_mode="thread_local"
            ):
                launches()
        finally:
            if collects:
                gc.enable()
        return graph

    def release_graphs(self) -> None:
        """Destroy every captured graph. Any thread may call this."""
        self._make_current()
        while self._graphs:
            self._graphs.pop().reset()

    def measure(self, work: Callable[[], None]) -> GpuMemory:
        """Run `work`, and return its peak memory and what is available afterwards."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        peak = torch.cuda.max_memory_reserved(self.device)
        gc.collect()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        outside = max(0, self._outside_bytes() - self._outside_at_start)
        return GpuMemory(total, free + torch.cuda.memory_reserved(self.device), peak, outside)

    def _outside_bytes(self) -> int:
        """Return the card's memory that is in use, but not by torch in this process."""
        free, total = torch.cuda.mem_get_info(self.device)
        return total - free - torch.cuda.memory_reserved(self.device)

    def _make_current(self) -> None:
        torch.cuda.set_device(self.device.index)
