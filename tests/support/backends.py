"""The back ends under test, by name. `make test-gpu` swaps the host's for the real device."""

import os
from functools import cache

import torch

from prefixserve.kernels.choice import load_kernels

ON_GPU = os.environ.get("PREFIXSERVE_TEST_GPU") == "1"
CUDA = "cuda" if ON_GPU else "emulated"
FAST_BACKENDS = (
    ["cuda-bfloat16", "cuda-float16", "cuda-float32"]
    if ON_GPU
    else ["cpu-bfloat16", "emulated-float16"]
)

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@cache
def backend(name):
    """`name` is a device or `emulated`, then after hyphens the weights' type and the cache's."""
    device, *types = name.split("-")
    dtype, cache_dtype = [*(getattr(torch, each) for each in types or ["float32"]), None][:2]
    if device == "emulated":
        from .emulator import emulated_kernels

        return emulated_kernels(dtype, cache_dtype)
    if device == "cpu":
        from prefixserve.kernels.cpu.backend import CpuKernels

        return CpuKernels(dtype, 2, cache_dtype=cache_dtype)
    return load_kernels(device, dtype, torch.get_num_threads(), cache_dtype=cache_dtype)


def assert_close(actual, expected, *dtypes):
    """Within the rounding of the coarsest of `dtypes` and `actual`'s own type. NaN never passes."""
    tolerance = max(_TOLERANCES[dtype] for dtype in (actual.dtype, *dtypes))
    expected = expected.float().cpu()
    size = float(expected.square().mean().sqrt()) if expected.numel() else 1.0
    torch.testing.assert_close(
        actual.float().cpu(), expected, rtol=tolerance, atol=tolerance * max(size, 1e-3)
    )
