"""Nets out the blocks that were stored and removed between two batches of events."""

from ..common.protocol.events import CacheEvents


class ChangeLog:
    def __init__(self) -> None:
        self._stored: dict[bytes, bool] = {}

    def note(self, block_hash: bytes, stored: bool) -> None:
        # A hash's changes alternate, so a second one undoes the first.
        if self._stored.pop(block_hash, None) is None:
            self._stored[block_hash] = stored

    def note_page(self, page: tuple[bytes, int], stored: bool) -> None:
        """Record a change if routers follow such pages: the first cache group's, and snapshots."""
        key, group = page
        if group <= 0:
            self.note(key, stored)

    def extend(self, events: CacheEvents) -> None:
        for block_hash in events.stored:
            self.note(block_hash, stored=True)
        for block_hash in events.removed:
            self.note(block_hash, stored=False)

    def drain(self) -> CacheEvents:
        if not self._stored:
            return _NO_EVENTS
        changes, self._stored = self._stored, {}
        return CacheEvents(
            stored=tuple(block_hash for block_hash, stored in changes.items() if stored),
            removed=tuple(block_hash for block_hash, stored in changes.items() if not stored),
        )


_NO_EVENTS = CacheEvents()
