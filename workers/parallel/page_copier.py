"""The tiers live with rank 0. To them, a page is the ranks' slices of it side by side."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..cache.tiers.copying import Copier, Copy
from ..runner.page_copier import PageCopier, make_page_copier
from ..runner.runner import ModelRunner
from .group import Follower, Leader


class Move(NamedTuple):
    kind: int
    blocks: Sequence[int]
    loaded: np.ndarray | None = None  # a row for each block, or else they are to be saved
    held: bool = False


class _JointCopy(NamedTuple):
    seconds: Future[float]

    def done(self) -> bool:
        """Raises if a rank was lost, so that half a page never counts as one."""
        return self.seconds.done() and self.wait() >= 0

    def wait(self) -> float:
        return self.seconds.result()


class LeaderPageCopier:
    """A `Copier`. Followers answer each move in turn, and a thread collects that."""

    def __init__(self, own: PageCopier, leader: Leader) -> None:
        self.page_bytes = tuple(leader.size * each for each in own.page_bytes)
        self._own, self._leader = own, leader
        self._collector = ThreadPoolExecutor(1, "pages")

    def allocate(self, kind: int, pages: int) -> np.ndarray:
        memory = self._own.allocate(kind, pages * self._leader.size)
        return memory.reshape(pages, self.page_bytes[kind])

    def save(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int], held: bool
    ) -> Copy:
        started, rows = perf_counter(), list(rows)
        own, *others = np.hsplit(memory, self._leader.size)
        self._leader.from_leader(Move(kind, blocks, held=held))

        def store(slices: Sequence[np.ndarray]) -> None:
            for columns, values in zip(others, slices, strict=True):
                columns[rows] = values

        return self._join(started, self._own.save(kind, blocks, own, rows, held), store)

    def load(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int]
    ) -> Copy:
        started, rows = perf_counter(), list(rows)
        own, *others = np.hsplit(memory, self._leader.size)
        self._leader.to_each([Move(kind, blocks, columns[rows]) for columns in others])
        return self._join(started, self._own.load(kind, blocks, own, rows), lambda _: None)

    def _join(self, started: float, own: Copy, take: Callable[[list], None]) -> Copy:
        def collect() -> float:
            take(self._leader.to_leader(None)[1:])
            own.wait()
            return perf_counter() - started

        return _JointCopy(self._collector.submit(collect))


class FollowerPageCopier:
    def __init__(self, runner: ModelRunner, group: Follower) -> None:
        self._own, self._group = _pages_of(runner), group
        self._answerer = ThreadPoolExecutor(1, "pages")

    def move(self, order: Move) -> None:
        kind, blocks, saved = order.kind, order.blocks, None
        if order.loaded is None:
            saved = self._own.allocate(kind, len(blocks))
            copy = self._own.save(kind, blocks, saved, range(len(blocks)), order.held)
        else:
            copy = self._own.load(kind, blocks, order.loaded, range(len(blocks)))
        self._answerer.submit(self._answer, copy, saved)

    def _answer(self, copy: Copy, saved: np.ndarray | None) -> None:
        try:
            copy.wait()
            self._group.to_leader(saved)
        except Exception as error:
            self._group.fail(error)


def make_copier(runner: ModelRunner, leader: Leader) -> Copier:
    return LeaderPageCopier(_pages_of(runner), leader) if leader.size > 1 else _pages_of(runner)


def _pages_of(runner: ModelRunner) -> PageCopier:
    return make_page_copier(runner.cache, runner.states.slots if runner.states else None)
