"""A worker's latest conversations, which it hands over when it drains."""

from collections.abc import Iterator, Sequence

from ...common.protocol.peers import Prefix


class RecentPrefixes:
    def __init__(self, most_blocks: int) -> None:
        self._most_blocks, self._blocks = most_blocks, 0
        self._prefixes: dict[bytes, Prefix] = {}  # oldest first, by a block that a next turn has

    def __iter__(self) -> Iterator[Prefix]:
        return reversed(self._prefixes.values())

    def add(self, tenant: str, hashes: Sequence[bytes], prompt_blocks: int) -> None:
        """It replaces the earlier turns of its conversation."""
        for key in self._prefixes.keys() & hashes:
            self._remove(key)
        if hashes:
            self._prefixes[hashes[max(0, prompt_blocks - 1)]] = Prefix(tenant, hashes)
            self._blocks += len(hashes)
        while self._blocks > self._most_blocks:
            self._remove(next(iter(self._prefixes)))

    def clear(self, tenant: str | None) -> None:
        for key, prefix in list(self._prefixes.items()):
            if tenant in (None, prefix.tenant):
                self._remove(key)

    def _remove(self, key: bytes) -> None:
        self._blocks -= len(self._prefixes.pop(key).hashes)
