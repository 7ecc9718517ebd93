"""Copies whole blocks and recurrent states between a runner's cache and host memory.

In host memory a page is one row of bytes, with all of its layers together. The classes here
implement `Copier` of `workers/cache/tiers/copying.py`, which describes their methods.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from math import gcd
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..common.protocol.worker_info import Capacity

STAGING_BYTES = 256 << 20  # the least device memory in which each direction gathers pages
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def save_staging_bytes(capacity: Capacity, block_bytes: int) -> int:
    """Return the device memory in which saves gather pages: enough for all that a step evicts."""
    blocks = -(-capacity.step_tokens // capacity.block_size) * len(capacity.windows)
    return max(STAGING_BYTES, blocks * block_bytes)


class Copied(NamedTuple):
    """A copy on the CPU, which has already ended."""

    seconds: float

    def done(self) -> bool:
        return True

    def wait(self) -> float:
        return self.seconds


class PageCopier:
    """The copier for a cache on the CPU, where a copy has ended when its call returns."""

    def __init__(self, cache: Tensor, states: Tensor | None) -> None:
        """`cache` is `[levels, blocks, values]`, and `states` is `[slots, layers, values]`."""
        pools = [cache.transpose(0, 1)]  # so that the first index picks a page
        if states is not None:
            pools.append(states)
        self.page_bytes = tuple(pool[0].numel() * pool.itemsize for pool in pools)
        self._pools = [
            pool.view(torch.uint8) if pool.numel() else pool.to(torch.uint8) for pool in pools
        ]

    def allocate(self, kind: int, pages: int) -> np.ndarray:
        return np.empty((pages, self.page_bytes[kind]), np.uint8)

    def save(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int], held: bool
    ) -> "Copied | Queued":
        started = perf_counter()
        pool = self._pools[kind].numpy()
        for block, row in zip(blocks, rows, strict=True):
            memory[row].reshape(pool.shape[1:])[:] = pool[block]
        return Copied(perf_counter() - started)

    def load(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int]
    ) -> "Copied | Queued":
        started = perf_counter()
        pool = self._pools[kind].numpy()
        for block, row in zip(blocks, rows, strict=True):
            pool[block] = memory[row].reshape(pool.shape[1:])
        return Copied(perf_counter() - started)


class Queued(NamedTuple):
    """A copy that is queued on a CUDA stream, with the host memory that it uses."""

    began: torch.cuda.Event
    ended: torch.cuda.Event
    memory: np.ndarray

    def done(self) -> bool:
        return self.ended.query()

    def wait(self) -> float:
        self.ended.synchronize()
        return self.began.elapsed_time(self.ended) / 1000


class StreamedPageCopier(PageCopier):
    """The copier for a GPU, with pinned memory and a stream for each direction.

    Pages are first gathered in a staging buffer on the device. A step that overwrites their blocks
    waits only for that, and not for the bus, as long as the save fits that buffer.
    """

    def __init__(
        self, cache: Tensor, states: Tensor | None, capacity: Capacity | None = None
    ) -> None:
        super().__init__(cache, states)
        self._pools = [_as_words(pool) for pool in self._pools]
        self._save_bytes = STAGING_BYTES
        if capacity:
            self._save_bytes = save_staging_bytes(capacity, self.page_bytes[0])
        self._device = cache.device
        self._to_host = torch.cuda.Stream(self._device)
        self._to_device = torch.cuda.Stream(self._device)
        self._queued: deque[Queued] = deque()  # keeps the memory of unfinished copies alive

    def allocate(self, kind: int, pages: int) -> np.ndarray:
        if pages * self.page_bytes[kind] <= STAGING_BYTES:
            shape = pages, self.page_bytes[kind]
            return torch.empty(shape, dtype=torch.uint8, pin_memory=True).numpy()
        # Pin a large array by hand, since torch would round its size up to a power of two.
        memory = super().allocate(kind, pages)
        runtime = torch.cuda.cudart()
        address = memory.ctypes.data
        torch.cuda.check_error(int(runtime.cudaHostRegister(address, memory.nbytes, 0)))
        weakref.finalize(memory, runtime.cudaHostUnregister, address)
        return memory

    def save(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int], held: bool
    ) -> Queued:
        torch.cuda.set_device(self._device)  # A new thread starts on card 0.
        steps = torch.cuda.current_stream(self._device)
        host = torch.from_numpy(memory)
        self._to_host.wait_stream(steps)
        with torch.cuda.stream(self._to_host):
            gathered = began = _record_event()
            staged, parts = self._staging(kind, len(blocks), self._save_bytes)
            for part in parts:
                indices = self._indices(blocks[part])
                torch.index_select(self._pools[kind], 0, indices, out=staged[: len(indices)])
                gathered = _record_event()
                for row, page in zip(rows[part], staged.flatten(1).view(torch.uint8), strict=False):
                    host[row].copy_(page, non_blocking=True)
            copy = self._track(began, memory)
        self._to_device.wait_event(gathered)
        if not held:
            steps.wait_event(gathered)
        return copy

    def load(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int]
    ) -> Queued:
        torch.cuda.set_device(self._device)
        pool = self._pools[kind]
        host = torch.from_numpy(memory)
        self._to_device.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._to_device):
            began = _record_event()
            staged, parts = self._staging(kind, len(blocks), STAGING_BYTES)
            for part in parts:
                for row, page in zip(rows[part], staged.flatten(1).view(torch.uint8), strict=False):
                    page.copy_(host[row], non_blocking=True)
                pool[self._indices(blocks[part])] = staged[: len(blocks[part])]
            return self._track(began, memory)

    def _staging(self, kind: int, pages: int, max_bytes: int) -> tuple[Tensor, list[slice]]:
        """Return a staging buffer on the current stream, and slices of the pages that fit it."""
        pool = self._pools[kind]
        size = self.page_bytes[kind]
        count = max(1, max_bytes // max(1, size))
        starts = range(0, pages, count) if size else ()  # empty pages need no copy
        parts = [slice(start, start + count) for start in starts]
        return pool.new_empty(min(count, pages), *pool.shape[1:]), parts

    def _indices(self, blocks: Sequence[int]) -> Tensor:
        indices = torch.tensor(blocks, pin_memory=self._device.type == "cuda")
        return indices.to(self._device, non_blocking=True)

    def _track(self, began: torch.cuda.Event, memory: np.ndarray) -> Queued:
        """Mark the end of a copy on the current stream, and keep its memory until then."""
        while self._queued and self._queued[0].done():
            self._queued.popleft()
        self._queued.append(Queued(began, _record_event(), memory))
        return self._queued[-1]


def _as_words(pool: Tensor) -> Tensor:
    """View bytes as the widest integers that fit, since a gather moves one element to a thread."""
    if not pool.numel():
        return pool
    return pool.view(_WORDS[gcd(8, pool.shape[-1], pool.storage_offset(), *pool.stride()[:-1])])


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def make_page_copier(
    cache: Tensor, states: Tensor | None, capacity: Capacity | None = None
) -> PageCopier:
    """Return the copier for the device that `cache` is on."""
    return (
        StreamedPageCopier(cache, states, capacity) if cache.is_cuda else PageCopier(cache, states)
    )
