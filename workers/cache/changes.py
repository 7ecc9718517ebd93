"""Collects the changes to a cache that a worker reports to its routers."""

from ..common.protocol.events import CacheEvents


class ChangeLog:
    """The net change in a set of block hashes since the last `drain`."""

    def __init__(self) -> None:
        self._stored: dict[bytes, bool] = {}  # True if the hash was stored, False if removed

    def note(self, block_hash: bytes, stored: bool) -> None:
        # A hash is stored and removed in turn, so its second change undoes its first.
        if self._stored.pop(block_hash, None) is None:
            self._stored[block_hash] = stored

    def note_page(self, page: tuple[bytes, int], stored: bool) -> None:
        """Record a page's change, if it is a block of the first cache group or a snapshot.

        Routers index only those pages. A snapshot of recurrent state has the group -1.
        """
        key, group = page
        if group <= 0:
            self.note(key, stored)

    def extend(self, events: CacheEvents) -> None:
        for block_hash in events.stored:
            self.note(block_hash, stored=True)
        for block_hash in events.removed:
            self.note(block_hash, stored=False)

    def drain(self) -> CacheEvents:
        """Return the changes so far, and forget them."""
        if not self._stored:
            return _NO_EVENTS
        changes, self._stored = self._stored, {}
        return CacheEvents(
            stored=tuple(block_hash for block_hash, stored in changes.items() if stored),
            removed=tuple(block_hash for block_hash, stored in changes.items() if not stored),
        )


_NO_EVENTS = CacheEvents()
