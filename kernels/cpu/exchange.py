"""Collectives between ranks on one machine, through shared memory (`csrc/exchange.cpp`)."""

import torch
from torch import Tensor

from ..exchange import Exchange, Rank
from .arguments import rows
from .launcher import Launcher

_HEAD_BYTES = 4096
SLOT_FLOATS = 1 << 16  # small enough that a slot stays in the L2 cache


class SharedMemoryExchange(Exchange):
    """Its collectives are kernel launches, so a forward pass remains a single C call."""

    def __init__(self, launcher: Launcher, rank: Rank, memory: Tensor) -> None:
        """`memory` holds `memory_bytes(ranks)` zero bytes, and every rank must have mapped it."""
        self.rank = rank
        self._launcher = launcher
        self._mailboxes = memory.view(torch.int32).view(rank.size, -1)

    @staticmethod
    def memory_bytes(ranks: int) -> int:
        """Return the size of the shared memory: a header and two slots for each rank."""
        return ranks * (_HEAD_BYTES + 2 * 4 * SLOT_FLOATS)

    def gather(self, local: Tensor, out: Tensor) -> None:
        assert local.shape == self.rank.columns(out).shape
        self._launch(local, out, adding=False)

    def merge(self, x: Tensor) -> None:
        self._launch(x, x, adding=True)

    def abandon(self) -> None:
        self._mailboxes[:, 0] = 1  # each mailbox's `abandoned` flag

    def _launch(self, local: Tensor, out: Tensor, adding: bool) -> None:
        group = self._mailboxes, SLOT_FLOATS, self.rank.index, self.rank.size
        self._launcher.launch("exchange", *group, *rows(local), *rows(out), *out.shape, adding)
