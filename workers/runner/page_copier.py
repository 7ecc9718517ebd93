"""Copies whole blocks and recurrent states between a runner's cache and host memory.

In host memory a page is one row of bytes, with all of its layers together.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

STAGING_BYTES = 256 << 20  # of the device's memory, for each direction


class Copied(NamedTuple):
    seconds: float

    def done(self) -> bool:
        return True

    def wait(self) -> float:
        return self.seconds


class PageCopier:
    """On the CPU, where a copy is done on return."""

    def __init__(self, cache: Tensor, states: Tensor | None) -> None:
        """`cache` is `[levels, blocks, values]`, and `states` is `[slots, layers, values]`."""
        pools = [cache.transpose(0, 1), *([] if states is None else [states])]
        self.page_bytes = tuple(pool[0].numel() * pool.itemsize for pool in pools)
        self._pools = [
            pool.view(torch.uint8) if pool.numel() else pool.to(torch.uint8) for pool in pools
        ]

    def allocate(self, kind: int, pages: int) -> np.ndarray:
        return np.empty((pages, self.page_bytes[kind]), np.uint8)

    def save(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int], held: bool
    ) -> "Copied | Queued":
        started, pool = perf_counter(), self._pools[kind].numpy()
        for block, row in zip(blocks, rows, strict=True):
            memory[row].reshape(pool.shape[1:])[:] = pool[block]
        return Copied(perf_counter() - started)

    def load(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int]
    ) -> "Copied | Queued":
        started, pool = perf_counter(), self._pools[kind].numpy()
        for block, row in zip(blocks, rows, strict=True):
            pool[block] = memory[row].reshape(pool.shape[1:])
        return Copied(perf_counter() - started)


class Queued(NamedTuple):
    began: torch.cuda.Event
    ended: torch.cuda.Event
    memory: np.ndarray

    def done(self) -> bool:
        return self.ended.query()

    def wait(self) -> float:
        self.ended.synchronize()
        return self.began.elapsed_time(self.ended) / 1000


class StreamedPageCopier(PageCopier):
    """On a GPU: pinned memory, and a stream for each direction beside that of the steps.

    Pages are gathered on the device first, so a step waits only for that, not for the bus.
    """

    def __init__(self, cache: Tensor, states: Tensor | None) -> None:
        super().__init__(cache, states)
        self._device = cache.device
        self._down, self._up = torch.cuda.Stream(self._device), torch.cuda.Stream(self._device)
        self._queued: deque[Queued] = deque()  # so that their memory outlives them

    def allocate(self, kind: int, pages: int) -> np.ndarray:
        if pages * self.page_bytes[kind] <= STAGING_BYTES:
            shape = pages, self.page_bytes[kind]
            return torch.empty(shape, dtype=torch.uint8, pin_memory=True).numpy()
        memory = super().allocate(kind, pages)  # torch would round it up to a power of two
        runtime, address = torch.cuda.cudart(), memory.ctypes.data
        torch.cuda.check_error(int(runtime.cudaHostRegister(address, memory.nbytes, 0)))
        weakref.finalize(memory, runtime.cudaHostUnregister, address)
        return memory

    def save(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int], held: bool
    ) -> Queued:
        steps, host = torch.cuda.current_stream(self._device), torch.from_numpy(memory)
        self._down.wait_stream(steps)
        with torch.cuda.stream(self._down):
            gathered = began = _record_event()
            staged, parts = self._staging(kind, len(blocks))
            for part in parts:
                indices = self._indices(blocks[part])
                torch.index_select(self._pools[kind], 0, indices, out=staged[: len(indices)])
                gathered = _record_event()
                for row, page in zip(rows[part], staged.flatten(1), strict=False):
                    host[row].copy_(page, non_blocking=True)
            copy = self._keep(began, memory)
        for writer in [self._up] if held else [self._up, steps]:
            writer.wait_event(gathered)
        return copy

    def load(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int]
    ) -> Queued:
        pool, host = self._pools[kind], torch.from_numpy(memory)
        self._up.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._up):
            began = _record_event()
            staged, parts = self._staging(kind, len(blocks))
            for part in parts:
                for row, page in zip(rows[part], staged.flatten(1), strict=False):
                    page.copy_(host[row], non_blocking=True)
                pool[self._indices(blocks[part])] = staged[: len(blocks[part])]
            return self._keep(began, memory)

    def _staging(self, kind: int, pages: int) -> tuple[Tensor, list[slice]]:
        """Memory of the current stream, and the parts that take turns in it."""
        pool, size = self._pools[kind], self.page_bytes[kind]
        count = max(1, STAGING_BYTES // max(1, size))
        parts = [slice(at, at + count) for at in range(0, pages if size else 0, count)]
        return pool.new_empty(min(count, pages), *pool.shape[1:]), parts

    def _indices(self, blocks: Sequence[int]) -> Tensor:
        indices = torch.tensor(blocks, pin_memory=self._device.type == "cuda")
        return indices.to(self._device, non_blocking=True)

    def _keep(self, began: torch.cuda.Event, memory: np.ndarray) -> Queued:
        while self._queued and self._queued[0].done():
            self._queued.popleft()
        self._queued.append(Queued(began, _record_event(), memory))
        return self._queued[-1]


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def make_page_copier(cache: Tensor, states: Tensor | None) -> PageCopier:
    return (StreamedPageCopier if cache.is_cuda else PageCopier)(cache, states)
