"""Keeps the model table in a store that all routers share, and changes it atomically.

Each change writes the next revision under its own number, which only one writer can create. So no
router holds a lock that it could die with.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from .entries import Table, read_table, write_table

if TYPE_CHECKING:
    from ..frontend.lora.table import Store

NAME = "models"  # of the table in Ray's store
_REVISIONS_KEPT = 32


class TableStore:
    """Reads and changes the table. Every call blocks."""

    def __init__(self, store: "Store") -> None:
        self._store = store
        self._cached = (0, write_table(Table()))

    def read(self) -> Table:
        return read_table(self._latest()[1])

    def update(self, change: Callable[[Table], object]) -> Table:
        """Apply `change` to the latest table, and return the result.

        `change` edits its argument, and is called again if another router writes first. If it
        raises, nothing is written.
        """
        while True:
            revision, stored = self._latest()
            table = read_table(stored)
            change(table)
            changed = write_table(table)
            if changed == stored or self._write(revision + 1, changed):
                return table

    def _write(self, revision: int, value: bytes) -> bool:
        if not self._store.put(str(revision), value, False):
            return False
        revisions = self._revisions()
        outdated = [each for each in revisions if each <= max(revisions) - _REVISIONS_KEPT]
        for each in outdated:
            self._store.delete(str(each))
        # A writer that was stalled for long may have taken a number that had been used and deleted.
        return revision not in outdated

    def _latest(self) -> tuple[int, bytes]:
        while True:
            cached = self._cached
            revision = max(self._revisions(), default=cached[0])
            if revision == cached[0]:
                return cached
            if (stored := self._store.get(str(revision))) is not None:
                self._cached = revision, stored
                return revision, stored

    def _revisions(self) -> list[int]:
        return [int(name) for name in self._store.names()]
