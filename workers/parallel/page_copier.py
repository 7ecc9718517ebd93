"""Copies pages between the tiers and the devices of all ranks.

The tiers live with rank 0. To them, a page is every rank's slice of a block, side by side.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ..cache.tiers.copying import Copier, Copy
from ..runner.page_copier import PageCopier
from ..runner.runner import ModelRunner
from .commands import LoadPages, PageSlices, SavePages, local_copier
from .group import Leader


class _GroupCopy(NamedTuple):
    """A `Copy` that is done when every rank has done its part."""

    seconds: Future[float]

    def done(self) -> bool:
        if not self.seconds.done():
            return False
        self.wait()  # This raises if a rank was lost, so that half a page never counts as one.
        return True

    def wait(self) -> float:
        return self.seconds.result()


class LeaderPageCopier:
    """A `Copier` for several ranks. Followers reply in order, and one thread collects that."""

    def __init__(self, local: PageCopier, leader: Leader) -> None:
        self.page_bytes = tuple(leader.size * slice_bytes for slice_bytes in local.page_bytes)
        self._local = local
        self._leader = leader
        self._collector = ThreadPoolExecutor(1, "pages")

    def allocate(self, kind: int, pages: int) -> np.ndarray:
        memory = self._local.allocate(kind, pages * self._leader.size)
        return memory.reshape(pages, self.page_bytes[kind])

    def save(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int], held: bool
    ) -> Copy:
        started_s = perf_counter()
        rows = list(rows)
        local_columns, *follower_columns = np.hsplit(memory, self._leader.size)
        self._leader.send(SavePages(kind, blocks, held))

        def store(replies: Sequence[PageSlices]) -> None:
            for columns, slices in zip(follower_columns, replies, strict=True):
                for row, data in zip(rows, slices, strict=True):
                    columns[row] = np.frombuffer(data, np.uint8)

        local_copy = self._local.save(kind, blocks, local_columns, rows, held)
        return self._collect(started_s, local_copy, store)

    def load(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int]
    ) -> Copy:
        started_s = perf_counter()
        rows = list(rows)
        local_columns, *follower_columns = np.hsplit(memory, self._leader.size)
        self._leader.send_each(
            LoadPages(kind, blocks, [columns[row].data for row in rows])
            for columns in follower_columns
        )
        local_copy = self._local.load(kind, blocks, local_columns, rows)
        return self._collect(started_s, local_copy, lambda replies: None)

    def collect_replies(self, kind: Any) -> Future[list[Any]]:
        """Return the followers' replies to the command that was just sent, which is no copy."""
        return self._collector.submit(lambda: self._leader.gather(None, kind)[1:])

    def _collect(
        self, started_s: float, local_copy: Copy, on_replies: Callable[[Sequence[PageSlices]], None]
    ) -> Copy:
        def wait_for_all() -> float:
            on_replies(self._leader.gather((), PageSlices)[1:])
            local_copy.wait()
            return perf_counter() - started_s

        return _GroupCopy(self._collector.submit(wait_for_all))


def make_copier(runner: ModelRunner, leader: Leader) -> Copier:
    """Return the copier that the tiers of a worker with this leader use."""
    local = local_copier(runner)
    return LeaderPageCopier(local, leader) if leader.size > 1 else local
