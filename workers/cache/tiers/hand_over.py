"""Takes over a draining peer's prefixes, one after another."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

from ...common.protocol.peers import Peer, Prefix
from .loader import PrefixLoader
from .transfer import Transfer


class HandOver:
    def __init__(self, loader: PrefixLoader, peer: Peer, prefixes: Sequence[Prefix]) -> None:
        self.done: Future[None] = Future()
        self.done.set_running_or_notify_cancel()
        self.prefixes = deque(prefixes)
        self._loader, self._peer = loader, peer
        self._transfer: Transfer | None = None

    def advance(self) -> None:
        """It gives up on a peer that stalls."""
        while not self._transfer or self._transfer.over:
            if not self.prefixes or (self._transfer and self._transfer.stalled):
                self.done.set_result(None)
                return
            prefix = self.prefixes.popleft()
            self._transfer = self._loader.take_over(self._peer, prefix.hashes, prefix.tenant)
