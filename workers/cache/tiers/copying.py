"""What the tiers ask of whatever moves pages: a runner, a disk or a link."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np

from ..cache import kind_of
from ..pool import Page


class Copy(Protocol):
    """Between the device and host memory. Any thread may ask."""

    def done(self) -> bool: ...

    def wait(self) -> float:
        """Return how many seconds it took."""


class Copier(Protocol):
    """Host memory is an array with a row of bytes for each page.

    A copy follows every step that was submitted before it, and later steps run beside it.
    """

    @property
    def page_bytes(self) -> Sequence[int]:
        """By kind: of a block, and then of any recurrent state."""

    def allocate(self, kind: int, pages: int) -> np.ndarray:
        """Runs on any thread."""

    def save(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int], held: bool
    ) -> Copy:
        """Later loads may overwrite the blocks. So may later steps, unless they are `held`."""

    def load(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int]
    ) -> Copy: ...


class PageBatch(NamedTuple):
    """The pages of a read, up to the first that is missing or fails its check."""

    memory: np.ndarray
    rows: Sequence[int]
    began_s: float = 0.0  # when the first byte came, by the tiers' clock
    ended_s: float = 0.0


class Read(Protocol):
    """Of pages of one kind. A `concurrent.futures.Future` is one."""

    def done(self) -> bool: ...

    def result(self) -> PageBatch: ...

    def cancel(self) -> object:
        """Let go of it, be it done or not."""


class Source(NamedTuple):
    tier: str
    read: Callable[[Sequence[Page]], Read]
    chunk_bytes: int  # the most that one read should ask for
    name: str = ""  # of a peer


class CopiedRead(NamedTuple):
    batch: PageBatch
    copies: Sequence[Copy] = ()

    def done(self) -> bool:
        return all(copy.done() for copy in self.copies)

    def result(self) -> PageBatch:
        for copy in self.copies:
            copy.wait()
        return self.batch

    def cancel(self) -> None:
        """Its memory is its own, and goes with the last reference."""


def chunks(pages: Iterable[Page], page_bytes: Sequence[int], most: int) -> Iterator[list[Page]]:
    """Runs of one kind, each of one page or of at most so many bytes."""
    for kind, group in groupby(pages, kind_of):
        run, count = list(group), max(1, most // max(1, page_bytes[kind]))
        yield from (run[at : at + count] for at in range(0, len(run), count))
