"""Runs a case on a back end and on the reference, and compares and times it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Self

import torch

from ....kernels.accuracy import TOLERANCES, describe_error, relative_error
from ....kernels.interface import Kernels
from ....kernels.reference.backend import ReferenceKernels
from .cases import Case
from .operands import Operands

_TIMED_CALLS = 3
_EVICTOR_BYTES = 128 << 20  # more than the caches of most processors


@dataclass(frozen=True)
class Limits:
    """The machine's speed, as torch's own copy and matmul reach it."""

    bytes_per_s: float
    flops_per_s: float

    @classmethod
    def measure(cls, kernels: Kernels) -> Self:
        device = kernels.device
        size, memory_bytes = (4096, 512 << 20) if device.type == "cuda" else (1024, 128 << 20)
        source, target = torch.ones(2, memory_bytes // 8, dtype=torch.int32, device=device)
        x = torch.ones(size, size, dtype=kernels.matmul_dtype, device=device)
        copy_s = _seconds(lambda: target.copy_(source), device)
        return cls(memory_bytes / copy_s, 2 * size**3 / _seconds(lambda: x @ x, device))


@dataclass
class Result:
    """What one case showed."""

    operation: str
    shape: str
    tolerance: float
    error: float | None = None
    failure: str | None = None  # None if it passed
    seconds: float | None = None
    share_of_limit: float | None = None


def check(kernels: Kernels, case: Case, limits: Limits | None = None) -> Result:
    """Compare a case with the reference. Given `limits`, also time it if it passes."""
    dtypes = [kernels.dtype, kernels.matmul_dtype]
    if case.operation in ("paged_attention", "expanded_attention"):
        dtypes.append(kernels.cache_dtype)
    if case.quantised:
        dtypes.append(torch.int8)  # The CPU rounds the inputs of such a matmul to 8 bits.
    result = Result(case.operation, case.shape, max(TOLERANCES[dtype] for dtype in dtypes))
    reference = ReferenceKernels(kernels.cache_dtype)
    expected = case.build(Operands(reference, kernels.weight_dtype))
    expected.run()
    try:
        launch = case.build(Operands(kernels, kernels.weight_dtype))
        launch.run()
        outputs = [output.cpu() for output in launch.outputs]  # A GPU reports its errors here.
        errors = [
            relative_error(actual, wanted, expected.usual_size)
            for actual, wanted in zip(outputs, expected.outputs, strict=True)
        ]
        error = float(torch.tensor(errors).max())  # Unlike Python's, this keeps a NaN.
        result.error = None if math.isnan(error) else error
        result.failure = describe_error(error, result.tolerance)
        if limits and not result.failure:
            run = kernels.record(launch.run) if launch.recordable else launch.run
            result.seconds = _seconds(run, kernels.device)
            memory_s = launch.moved_bytes / limits.bytes_per_s
            least_s = max(memory_s, launch.flops / limits.flops_per_s)
            result.share_of_limit = least_s / result.seconds
    except Exception as raised:  # Compilers and drivers raise many types.
        result.failure = f"it raised {type(raised).__name__}: {raised}"
    return result


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    """Return the fastest of a few calls, each with cold caches as in a real forward pass."""
    evictor = torch.empty(_EVICTOR_BYTES, dtype=torch.uint8, device=device)
    times = []
    for _ in range(_TIMED_CALLS):
        evictor.add_(1)
        if device.type == "cuda":
            began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            began.record()
            run()
            ended.record()
            ended.synchronize()
            times.append(began.elapsed_time(ended) / 1000)
        else:
            started = perf_counter()
            run()
            times.append(perf_counter() - started)
    return min(times)
