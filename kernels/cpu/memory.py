"""Allocates memory on huge pages.

Decoding reads every weight once a step, which is far more than the TLB covers with small pages.
"""

import ctypes
import math
import mmap
import threading
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
_CACHE_LINE = 64


class Arena:
    """Cuts zeroed tensors from large slabs. A slab is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if size > len(self._free):
                self._free = _slab(max(size, _SLAB))
            taken = self._free[:size]
            self._free = self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(shape)


def release(first: Tensor) -> None:
    """Give the pages of an arena's first tensor back to the system, until they are next written."""
    size = ctypes.c_size_t(first.nbytes - first.nbytes % _HUGE_PAGE)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(first.data_ptr()), size, mmap.MADV_DONTNEED)


def _slab(size: int) -> Tensor:
    """Map at least `size` zero bytes, aligned to a huge page."""
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has transparent huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    # Whoever cuts from the slab later may be outside inference mode.
    with torch.inference_mode(False):
        slab = torch.frombuffer(pages, dtype=torch.uint8)
        return slab[-slab.data_ptr() % _HUGE_PAGE :]
