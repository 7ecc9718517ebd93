"""Matrices with a row for each token, of which each rank holds a share."""

import torch
from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.linear import Matrix
from .base import Workspace


class VocabularyShard:
    def __init__(self, vocabulary: int, workspace: Workspace) -> None:
        self._kernels = workspace.kernels
        self._exchange = workspace.exchange
        self.held = (self._exchange.rank if self._exchange else Rank()).share(vocabulary)
        if self._exchange:
            count = workspace.step_tokens
            self._rows = workspace.shared("rows", lambda: torch.zeros(count, dtype=torch.int32))

    def look_up(self, tokens: Tensor, table: Matrix, scale: float, out: Tensor) -> None:
        kernels = self._kernels
        first = self.held.start
        if not self._exchange:
            kernels.embed(tokens, table, scale, out)
            return
        rows = self._rows[: len(tokens)]
        kernels.call(lambda: torch.clamp(tokens - first, 0, len(self.held) - 1, out=rows))
        kernels.embed(rows, table, scale, out)
        kernels.call(lambda: out.masked_fill_((rows + first != tokens)[:, None], 0))
        self._exchange.merge(out)

    def multiply(self, x: Tensor, table: Matrix, out: Tensor) -> None:
        own = self._exchange.rank.columns(out) if self._exchange else out
        self._kernels.linear(x, table, own)
        if self._exchange:
            self._exchange.gather(own, out)
