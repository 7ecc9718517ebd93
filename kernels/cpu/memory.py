"""Allocates memory on huge pages.

Decoding reads every weight once a step, which is far more than the TLB covers with small pages.
"""

import ctypes
import math
import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
_CACHE_LINE = 64


class Arena:
    """Cuts zeroed tensors from large slabs. A slab is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._slab: Callable[[], mmap.mmap | None] = lambda: None  # a weak reference to the last
        self._used = 0  # the offset of its first free byte
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            slab = self._slab()
            if slab is None or self._used + size > len(slab):
                slab = _slab(max(size, _SLAB))
                self._slab = weakref.ref(slab)
                self._used = -_bytes(slab).data_ptr() % _HUGE_PAGE
            taken = _bytes(slab)[self._used :][:size]
            self._used += size + -size % _CACHE_LINE
        return taken.view(dtype).view(shape)


def release(first: Tensor) -> None:
    """Give the pages of an arena's first tensor back to the system, until they are next written."""
    size = ctypes.c_size_t(first.nbytes - first.nbytes % _HUGE_PAGE)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(first.data_ptr()), size, mmap.MADV_DONTNEED)


def _slab(size: int) -> mmap.mmap:
    """Map zero bytes, enough for `size` of them to be aligned to a huge page."""
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has transparent huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _bytes(slab: mmap.mmap) -> Tensor:
    with torch.inference_mode(False):  # whoever writes to it later may be outside inference mode
        return torch.frombuffer(slab, dtype=torch.uint8)
