"""A stand-in for `kernels.cuda.gpu.Gpu`, under which the CUDA back end runs on the host.

It cannot show a GPU's rounding, inline PTX, or races between blocks.
"""

from functools import cache, partial
from itertools import count
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from prefixserve.kernels.cuda.backend import CudaKernels
from prefixserve.kernels.cuda.gpu import Gpu, GpuMemory
from prefixserve.kernels.cuda.tuning import Tuner

from .interpreter import interpret
from .process import Process

# torch has a product with float32 output only on GPUs.
_library = torch.library.Library("aten", "IMPL")
_library.impl("mm.dtype_out", lambda a, b, dtype, *, out: out.copy_(a.float() @ b.float()), "CPU")


def _scaled_mm(a, b, scale_a, scale_b, *, bias, out_dtype, use_fast_accum, out):
    """torch has block scales only on GPUs. It and cuBLAS demand these layouts there."""
    (rows, inputs), outputs = a.shape, b.shape[1]
    assert a.is_contiguous() and b.T.is_contiguous() and inputs % 16 == outputs % 16 == 0
    assert scale_a.dtype == scale_b.dtype == torch.float32 and out_dtype == out.dtype
    if scale_a.shape == (rows, 1):
        assert scale_b.shape == (1, outputs) and scale_a.is_contiguous() and scale_b.is_contiguous()
    else:
        assert scale_a.stride() == (1, rows) and scale_b.T.is_contiguous() and not use_fast_accum
        assert rows % 4 == len(scale_b) % 4 == 0 and scale_b.shape[1] == -(-outputs // 128)
        scale_a = scale_a.repeat_interleave(128, 1)
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :outputs]
    out.copy_((a.float() * scale_a) @ (b.float() * scale_b) + (0 if bias is None else bias))


class _EmulatedKernels(CudaKernels):
    def call(self, work):
        """A real graph holds the launches of torch's operations too."""
        self.gpu._enqueue(work)


def emulated_kernels(dtype, cache_dtype=None, batch_invariant=False, **options):
    return _EmulatedKernels(dtype, EmulatedGpu(**options), cache_dtype, batch_invariant)


class EmulatedGpu(Gpu):
    def __init__(self, processors=2, missing_barrier=None):
        self.device = torch.device("cpu")
        self.processors = processors
        self.warp_groups = True
        self.capability = (9, 0)
        self.tuner = Tuner(self.seconds, self.wait)
        self.replays = 0
        self.memory = GpuMemory(total_bytes=0, available_bytes=0, peak_bytes=0)
        self._process = cache(partial(Process, missing_barrier=missing_barrier))
        self._seeds = count()
        self._addressed = []
        self._graph = None

    def address(self, tensor):
        self._addressed.append(tensor)
        return super().address(tensor)

    def empty(self, *shape, dtype=torch.float32):
        poison = float("nan") if dtype.is_floating_point else min(2**30 - 1, torch.iinfo(dtype).max)
        return torch.full(shape, poison, dtype=dtype)

    def load(self, source, name):
        assert self._graph is None, "a kernel was compiled during a capture"
        return source, name

    def launch(self, kernel, grid, threads, arguments):
        (source, name), tensors, self._addressed = kernel, self._addressed, []
        process = self._process(source)
        self._enqueue(
            lambda: process.launch(name, grid, threads, arguments, tensors, next(self._seeds))
        )

    def launch_triton(self, kernel, grid, *values, **fixed):
        self._enqueue(partial(interpret, kernel, grid, values, fixed))

    def matmul(self, *tensors):
        self._enqueue(partial(super().matmul, *tensors))

    def scaled_matmul(self, *tensors):
        def run():
            with mock.patch.object(torch, "_scaled_mm", _scaled_mm):
                Gpu.scaled_matmul(self, *tensors)

        self._enqueue(run)

    def batched_matmul(self, *tensors):
        self._enqueue(partial(super().batched_matmul, *tensors))

    def capture(self, launches):
        """As in a real graph, addresses, grids and scalars are frozen and no Python runs again."""
        launches()
        self._graph = graph = []
        try:
            with _OnlyViewsAndScratch():
                launches()
        finally:
            self._graph = None

        def replay():
            self.replays += 1
            for node in graph:
                node()

        return replay

    def seconds(self, launches):
        """Every way takes as long as any other, once it has shown that it can be captured."""
        self.capture(launches)
        return 1.0

    def wait(self):
        pass

    def release_graphs(self):
        """An emulated graph is freed with its last reference."""

    def measure(self, work):
        work()
        return self.memory

    def _enqueue(self, node):
        if self._graph is None:
            node()
        else:
            self._graph.append(node)


class _OnlyViewsAndScratch(TorchDispatchMode):
    """Anything else would either wait for the device or be missing from the emulated graph."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        allowed = operation.is_view or operation is torch.ops.aten.full.default
        assert allowed, f"{operation} was called during a capture"
        return operation(*args, **kwargs or {})
