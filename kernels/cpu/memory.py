"""Allocates memory on huge pages.

Decoding reads every weight once a step, which is far more than the TLB covers with small pages.
"""

import ctypes
import math
import mmap
import re
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
_CACHE_LINE = 64
_FEW_BYTES = 8 << 20  # The TLB covers this much with small pages.
_HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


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


def on_huge_pages(mapped: Tensor) -> Tensor:
    """Return the bytes of a mapped file, or a private copy if only that can be on huge pages.

    The file must have been read. Whether its pages are huge depends on its file system.
    """
    try:
        copy_gains = "[never]" not in _HUGE_PAGE_SETTING.read_text()
        small_bytes = mapped.nbytes - _huge_bytes(mapped.data_ptr())
    except OSError:  # a system without transparent huge pages
        return mapped
    if not copy_gains or small_bytes <= max(mapped.nbytes // 4, _FEW_BYTES):
        return mapped
    copy = Arena().zeros((mapped.nbytes,), torch.uint8)
    for target, source in zip(copy.split(_SLAB), mapped.split(_SLAB), strict=True):
        target.copy_(source)
        release(source)  # so that the weights are never resident twice
    return copy


def _huge_bytes(address: int) -> int:
    """Return how much of the file that is mapped at `address` lies on huge pages."""
    maps = Path("/proc/self/smaps").read_bytes()
    entry = (b"\n" + maps).partition(b"\n%08x-" % address)[2].partition(b"VmFlags")[0]
    return 1024 * sum(map(int, re.findall(rb"PmdMapped: +(\d+) kB", entry)))


def release(first: Tensor) -> None:
    """Give the pages of a tensor back to the system, until they are next used.

    The tensor must begin at a page, as an arena's first does. An arena's pages return as zeros, and
    a mapped file's with its contents.
    """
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
