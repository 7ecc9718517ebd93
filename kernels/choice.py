"""Picks the back end for a `device` setting."""

import logging
from typing import Literal

import torch

from .interface import Kernels
from .reference.backend import ReferenceKernels

logger = logging.getLogger(__name__)

Device = Literal["auto", "cuda", "cpu", "reference"]


class BackendUnavailable(RuntimeError):
    """This machine lacks what a back end needs."""


def load_kernels(device: Device, weight_dtype: torch.dtype, threads: int) -> Kernels:
    """A back end is imported only when chosen: each needs tools that the others do not."""
    torch.set_num_threads(threads)
    if device == "cuda" or (device == "auto" and torch.cuda.is_available()):
        if not torch.cuda.is_available():
            raise BackendUnavailable(
                f"device is 'cuda', but torch {torch.__version__} finds no GPU; "
                "set device to 'auto' or 'cpu'"
            )
        try:
            from .cuda.backend import CudaKernels
        except ImportError as error:
            raise BackendUnavailable(
                f"the CUDA back end needs {error.name}; install the 'cuda' extra or set device to "
                "'cpu'"
            ) from error
        return CudaKernels(weight_dtype)
    if device != "reference":
        from .cpu.backend import CpuKernels
        from .cpu.build import BuildError

        try:
            return CpuKernels(weight_dtype, threads)
        except BuildError as error:
            logger.warning("Falling back to the slow torch reference kernels: %s", error)
    return ReferenceKernels()
