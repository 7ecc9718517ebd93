"""Slots of recurrent state, and the log from which accepted drafts are replayed."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..protocol.snapshots import block_of, snapshot_key
from .changes import ChangeLog
from .pool import BlockPool


class StatePool(BlockPool):
    """A slot holds a running sequence's state, or a snapshot published under `snapshot_key`.

    A snapshot is referenced only until whoever resumes from it has a state of its own, so running
    sequences can take the slots of all snapshots.
    """

    def __init__(self, slots: int, log_rows: int, changes: ChangeLog) -> None:
        super().__init__(slots, changes=changes)
        self.free_rows = list(range(log_rows))
        self.wanted: Counter[bytes] = Counter()  # blocks whose snapshots unfinished requests want

    def snapshot(self, block_hash: bytes) -> int | None:
        return self.published[0].get(snapshot_key(block_hash))

    def allocate_spare(self) -> int | None:
        """A slot for a new snapshot, unless that would evict one that a request wants."""
        return self.allocate() if self._empty or self._oldest_unwanted() is not None else None

    def withdraw(self, slot: int) -> None:
        """Let the only holder of a snapshot write to it."""
        assert self.references[slot] == 1
        self._unpublish(slot)

    def evict_last(self, hashes: Iterable[bytes]) -> None:
        for slot in self._idle(hashes):
            self._evictable.move_to_end(slot)

    def evict_first(self, hashes: Iterable[bytes]) -> None:
        for slot in self._idle(hashes):
            self._evictable.move_to_end(slot, last=False)

    def _evict(self) -> int:
        if (slot := self._oldest_unwanted()) is not None:
            self._evictable.move_to_end(slot, last=False)
        return super()._evict()

    def _oldest_unwanted(self) -> int | None:
        keys = ((slot, self._keys[slot]) for slot in self._evictable)
        return next(
            (slot for slot, key in keys if key and block_of(key[0]) not in self.wanted), None
        )

    def _idle(self, hashes: Iterable[bytes]) -> Sequence[int]:
        slots = map(self.snapshot, hashes)
        return [slot for slot in slots if slot is not None and slot in self._evictable]
