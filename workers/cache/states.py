"""The pool of slots for recurrent state, and of the log rows that hold draft tokens' updates."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ..common.protocol.snapshots import block_of, snapshot_key
from .changes import ChangeLog
from .pool import STATES, BlockPool


class StatePool(BlockPool):
    """Slots that each hold a running sequence's state, or a snapshot under its `snapshot_key`.

    A snapshot is referenced only until the sequence that resumes from it has a slot of its own, so
    running sequences can take the slots of all snapshots.
    """

    def __init__(self, slots: int, log_rows: int, changes: ChangeLog) -> None:
        super().__init__(slots, changes=changes)
        self.free_rows = list(range(log_rows))  # of the draft log; see `RecurrentTable`
        self.wanted: Counter[bytes] = Counter()  # blocks whose snapshots unfinished requests want

    def snapshot(self, block_hash: bytes) -> int | None:
        """Return the slot with the state after this block, if there is one."""
        return self.published[0].get(snapshot_key(block_hash))

    def allocate_spare(self) -> int | None:
        """Return a slot for a new snapshot, or None if that would evict one that is wanted."""
        return self.allocate() if self._empty or self._oldest_unwanted() is not None else None

    def withdraw(self, slot: int) -> None:
        """Unpublish a snapshot, so that the only sequence that refers to it may write to it."""
        assert self.references[slot] == 1
        self._displace(slot, worth_saving=True)

    def keep(self, hashes: Sequence[bytes]) -> None:
        """Offer the snapshots after these blocks to the subscribers, such as the disk tier.

        Publishing a snapshot does not do this, since most of an answer's are soon superseded.
        """
        for queue in self.subscribers:
            queue += [(snapshot_key(block_hash), STATES) for block_hash in hashes]

    def evict_last(self, hashes: Iterable[bytes]) -> None:
        """Count the idle snapshots after these blocks as just used."""
        for slot in self._idle(hashes):
            self.acquire(slot)
            self.release(slot)

    def evict_first(self, hashes: Iterable[bytes]) -> None:
        """Have the idle snapshots after these blocks evicted before any others."""
        for slot in self._idle(hashes):
            self.mark_useless(slot)

    def _next_victim(self) -> int:
        slot = self._oldest_unwanted()
        return super()._next_victim() if slot is None else slot

    def _oldest_unwanted(self) -> int | None:
        for slot in self._evictable:
            page = self._pages[slot]
            if page and block_of(page[0]) not in self.wanted:
                return slot
        return None

    def _idle(self, hashes: Iterable[bytes]) -> Sequence[int]:
        slots = map(self.snapshot, hashes)
        return [slot for slot in slots if slot is not None and slot in self._evictable]
