"""Slots of recurrent state, and the log from which accepted drafts are replayed."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..protocol.snapshots import snapshot_key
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
        self.wanted: Counter[bytes] = Counter()  # blocks after which requests want a snapshot

    def snapshot(self, block_hash: bytes) -> int | None:
        return self.published[0].get(snapshot_key(block_hash))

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

    def _idle(self, hashes: Iterable[bytes]) -> Sequence[int]:
        slots = map(self.snapshot, hashes)
        return [slot for slot in slots if slot is not None and slot in self._evictable]
