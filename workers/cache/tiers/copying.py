"""The interfaces through which pages are copied to and from the device, and read from a tier.

A page is one KV block of one cache group, or one recurrent state. Its `kind` says which: see
`kind_of`. In host memory, pages of one kind are the rows of a 2-D array of bytes.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np

from ..cache import kind_of
from ..pool import Page

ALLOCATION_ERRORS = MemoryError, RuntimeError  # torch raises RuntimeError for pinned memory


class Copy(Protocol):
    """A copy between the device and host memory that has been started. Any thread may use it."""

    def done(self) -> bool: ...

    def wait(self) -> float:
        """Wait for the copy to end, and return how many seconds it took."""


class Copier(Protocol):
    """Copies pages between a runner's device cache and host memory.

    A copy runs after every step that was submitted before it. Later steps run beside it.
    """

    @property
    def page_bytes(self) -> Sequence[int]:
        """The size of a page of each kind: a KV block, then a recurrent state if there is one."""

    def allocate(self, kind: int, pages: int) -> np.ndarray:
        """Return host memory with a row for each page. Any thread may call this."""

    def save(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int], held: bool
    ) -> Copy:
        """Start to copy device `blocks` to `rows` of `memory`.

        A later load or step may safely overwrite the blocks, because it waits for this copy. With
        `held`, the caller promises that no step writes to the blocks, and steps do not wait.
        """

    def load(
        self, kind: int, blocks: Sequence[int], memory: np.ndarray, rows: Sequence[int]
    ) -> Copy:
        """Start to copy `rows` of `memory` to device `blocks`."""


class PageBatch(NamedTuple):
    """The result of a read: its pages, up to the first that is missing or fails its check."""

    memory: np.ndarray
    rows: Sequence[int]  # the row of `memory` that holds each page
    began_s: float = 0.0  # when the first byte arrived, by the tiers' clock
    ended_s: float = 0.0  # when the last byte arrived


class Read(Protocol):
    """A read of pages of one kind into host memory. A `concurrent.futures.Future` qualifies."""

    def done(self) -> bool: ...

    def result(self) -> PageBatch: ...

    def cancel(self) -> object:
        """Release whatever the read holds, whether or not it is done."""


class CopiedRead(NamedTuple):
    """A read whose rows are valid once some copies from the device have ended."""

    batch: PageBatch
    copies: Sequence[Copy] = ()

    def done(self) -> bool:
        return all(copy.done() for copy in self.copies)

    def result(self) -> PageBatch:
        for copy in self.copies:
            copy.wait()
        return self.batch

    def cancel(self) -> None:
        """Do nothing: the memory is freed with its last reference."""


def split_into_chunks(
    pages: Iterable[Page], page_bytes: Sequence[int], max_bytes: int
) -> Iterator[list[Page]]:
    """Yield the pages in order, in runs of one kind that are one page or at most `max_bytes`."""
    for kind, same_kind in groupby(pages, kind_of):
        run = list(same_kind)
        chunk_pages = max(1, max_bytes // max(1, page_bytes[kind]))
        for start in range(0, len(run), chunk_pages):
            yield run[start : start + chunk_pages]
