"""Picks the back end for a `device` setting."""

import logging
from typing import Literal

import torch

from .interface import BackendUnavailable, Kernels
from .reference.backend import ReferenceKernels

logger = logging.getLogger(__name__)

Device = Literal["auto", "cuda", "cpu", "reference"]


def load_kernels(
    device: Device,
    weight_dtype: torch.dtype,
    threads: int,
    cpu_products: str = "float32",
    cache_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Kernels:
    """Return the back end that `device` names. `auto` takes a GPU if there is one.

    A `cpu_products` of `auto` takes bfloat16 matmuls where the weights and the CPU allow them.
    A back end is imported only when it is chosen, because each needs tools that the others do not.
    """
    torch.set_num_threads(threads)
    # torch counts GPUs through NVML, which also sees those that its CUDA runtime cannot use.
    if device == "cuda" or (device == "auto" and torch.cuda.device_count()):
        _check_cuda_starts()
        try:
            from .cuda.backend import CudaKernels
        except ImportError as error:
            raise BackendUnavailable(
                f"the CUDA back end needs {error.name}; install the 'cuda' extra, or 'cuda12' for "
                "a torch that is built for CUDA 12, or set device to 'cpu'"
            ) from error
        return CudaKernels(weight_dtype, cache_dtype=cache_dtype, batch_invariant=batch_invariant)
    if device == "reference":
        return ReferenceKernels(cache_dtype)
    return _cpu_kernels(weight_dtype, threads, cpu_products, cache_dtype)


def leave_cores_to(backend: str) -> None:
    """Keep torch to one thread from now on, if the back end of that name has threads of its own.

    Torch's threads would spin after each of its operations, on the cores that the kernels need.
    """
    if backend == "cpu" and torch.get_num_threads() > 1:
        torch.set_num_threads(1)


def _check_cuda_starts() -> None:
    """Raise `BackendUnavailable`, with the driver's own complaint, unless torch can use a GPU."""
    if torch.cuda.is_available():
        return
    if not torch.cuda.device_count():
        raise BackendUnavailable(
            f"device is 'cuda', but torch {torch.__version__} finds no GPU; set device to 'auto' "
            "or 'cpu', or on a machine with a GPU install a CUDA build of torch"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise BackendUnavailable(
            f"this machine has a GPU, but torch {torch.__version__}, which is built for CUDA "
            f"{torch.version.cuda}, cannot use its driver: {error}\nUpdate the driver, or install "
            "a CUDA 12 build of torch and the 'cuda12' extra, or set device to 'cpu'"
        ) from error


def _cpu_kernels(
    weight_dtype: torch.dtype, threads: int, cpu_products: str, cache_dtype: torch.dtype | None
) -> Kernels:
    """Return the C++ back end, or the torch reference if the C++ cannot be compiled."""
    from .cpu.backend import CpuKernels
    from .cpu.build import BuildError

    round_inputs = cpu_products != "float32" and weight_dtype == torch.bfloat16
    try:
        kernels = CpuKernels(weight_dtype, threads, round_inputs, cache_dtype)
    except BuildError as error:
        logger.warning("Falling back to the slow torch reference kernels: %s", error)
        return ReferenceKernels(cache_dtype)
    if cpu_products == "bfloat16" and not kernels.rounds_inputs:
        logger.warning(
            "cpu_products is 'bfloat16', which needs bfloat16 weights and a CPU with AVX512-BF16; "
            "using float32"
        )
    return kernels
