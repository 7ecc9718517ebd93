"""Shares out the adapter slots during one round of admission."""

from collections.abc import Iterable


class AdapterSlots:
    """A request that finds no slot steps aside, and closes one adapter to those behind it.

    That is the adapter that was joined longest ago. It stays so until it drains, or until another
    has only older requests left, so the wait ends however many requests arrive.
    """

    def __init__(self, count: int, running: Iterable[bytes | None]) -> None:
        self._count = count
        self._taken: dict[bytes, None] = {}  # least recently joined first
        self._closed: bytes | None = None
        for adapter in filter(None, running):
            self._join(adapter)

    def claim(self, adapter: bytes | None) -> bool:
        if adapter is None:
            return True
        if adapter not in self._taken and len(self._taken) >= self._count:
            self._closed = next(iter(self._taken), None)
            return False
        if adapter == self._closed:
            return False
        self._join(adapter)
        return True

    def _join(self, adapter: bytes) -> None:
        self._taken.pop(adapter, None)
        self._taken[adapter] = None
