"""Slots of recurrent state, and the log from which accepted drafts are replayed."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..common.protocol.snapshots import block_of, snapshot_key
from .changes import ChangeLog
from .pool import STATES, BlockPool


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
        self._displace(slot, worth_saving=True)

    def keep(self, hashes: Sequence[bytes]) -> None:
        """Offer snapshots to the disk. Most of an answer's are outdated too soon for that."""
        for queue in self.subscribers:
            queue += [(snapshot_key(block_hash), STATES) for block_hash in hashes]

    def evict_last(self, hashes: Iterable[bytes]) -> None:
        for slot in self._idle(hashes):
            self.acquire(slot)
            self.release(slot)

    def evict_first(self, hashes: Iterable[bytes]) -> None:
        for slot in self._idle(hashes):
            self.mark_useless(slot)

    def _next_victim(self) -> int:
        slot = self._oldest_unwanted()
        return super()._next_victim() if slot is None else slot

    def _oldest_unwanted(self) -> int | None:
        keys = ((slot, self._pages[slot]) for slot in self._evictable)
        return next(
            (slot for slot, key in keys if key and block_of(key[0]) not in self.wanted), None
        )

    def _idle(self, hashes: Iterable[bytes]) -> Sequence[int]:
        slots = map(self.snapshot, hashes)
        return [slot for slot in slots if slot is not None and slot in self._evictable]
