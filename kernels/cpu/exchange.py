"""Launches `csrc/exchange.cpp`, inside the one C call of a forward pass."""

import torch
from torch import Tensor

from ..exchange import Exchange, Rank
from .arguments import rows
from .launcher import Launcher

_HEAD_BYTES = 4096
SLOT_FLOATS = 1 << 16  # which stay in the L2 cache


class SharedMemoryExchange(Exchange):
    def __init__(self, launcher: Launcher, rank: Rank, memory: Tensor) -> None:
        """`memory` is `memory_bytes` of zeros, which all ranks have mapped."""
        self.rank, self._launcher = rank, launcher
        self._mailboxes = memory.view(torch.int32).view(rank.size, -1)

    @staticmethod
    def memory_bytes(ranks: int) -> int:
        return ranks * (_HEAD_BYTES + 2 * 4 * SLOT_FLOATS)

    def gather(self, own: Tensor, out: Tensor) -> None:
        assert own.shape == self.rank.columns(out).shape
        self._launch(own, out, adding=False)

    def merge(self, x: Tensor) -> None:
        self._launch(x, x, adding=True)

    def abandon(self) -> None:
        self._mailboxes[:, 0] = 1

    def _launch(self, own: Tensor, out: Tensor, adding: bool) -> None:
        group = self._mailboxes, SLOT_FLOATS, self.rank.index, self.rank.size
        self._launcher.launch("exchange", *group, *rows(own), *rows(out), *out.shape, adding)
