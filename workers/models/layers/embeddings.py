"""The two ends of a decoder: tokens to hidden states, and hidden states to logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.interface import Kernels
from ....kernels.linear import Matrix
from ..loading.source import OUTPUT_LAYER, WeightSource
from .base import Module, Shapes, Workspace


class VocabularyShard:
    """The range of the vocabulary that this rank holds of a table with a row for each token."""

    def __init__(self, vocabulary: int, workspace: Workspace) -> None:
        self._kernels = workspace.kernels
        self._exchange = workspace.exchange
        rank = self._exchange.rank if self._exchange else Rank()
        self.token_ids = rank.shard(vocabulary)
        if self._exchange:
            count = workspace.step_tokens
            self._rows = workspace.shared("rows", lambda: torch.zeros(count, dtype=torch.int32))

    def look_up(self, tokens: Tensor, table: Matrix, scale: float, out: Tensor) -> None:
        """Write each token's row of the whole table, times `scale`, to `out` on every rank."""
        kernels = self._kernels
        if not self._exchange:
            kernels.embed(tokens, table, scale, out)
            return
        # Look up the nearest row that this rank holds, zero it if it was another token's, and
        # sum over the ranks.
        first = self.token_ids.start
        rows = self._rows[: len(tokens)]
        kernels.call(lambda: torch.clamp(tokens - first, 0, len(self.token_ids) - 1, out=rows))
        kernels.embed(rows, table, scale, out)
        kernels.call(lambda: out.masked_fill_((rows + first != tokens)[:, None], 0))
        self._exchange.merge(out)

    def multiply(self, x: Tensor, table: Matrix, out: Tensor) -> None:
        """Write `x` times the whole table to `out`, `[rows, vocabulary]`, on every rank."""
        shard = self._exchange.rank.columns(out) if self._exchange else out
        self._kernels.linear(x, table, shard)
        if self._exchange:
            self._exchange.gather(shard, out)


@dataclass
class Embeddings(Module):
    """The input embedding and the output layer, each `[vocabulary, hidden size]`."""

    name: str
    vocabulary: int
    hidden_size: int
    tied: bool  # whether the config says that one table serves both ends
    scale: float = 1.0  # multiplies the input embeddings
    logit_cap: float | None = None  # the soft cap on the logits
    # The last rows of the vocabulary that are not the model's. They are zero, and adapters that add
    # tokens replace them. Other requests never sample those tokens.
    spare_tokens: int = 0
    # Of several pipeline stages, only the first holds the input, and only the last the output.
    has_input: bool = True
    has_output: bool = True
    lends_input: bool = False  # The last stage holds the input table too, for a drafting head.

    @property
    def own_tokens(self) -> int:
        """The size of the checkpoint's vocabulary."""
        return self.vocabulary - self.spare_tokens

    def weight_shapes(self) -> Shapes:
        names = [self.name] if self.tied else [self.name, OUTPUT_LAYER]
        return {f"{name}.weight": (self.own_tokens, self.hidden_size) for name in names}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        if not (self.has_input or self.has_output):
            return
        names = self._stored_names(source)
        if not (self.lends_input or (self.has_input and self.has_output)):
            names = names[:1] if self.has_input else names[-1:]
        self._shard = VocabularyShard(self.vocabulary, workspace)
        tables = [source.table(name, self._shard.token_ids, self.hidden_size) for name in names]
        self.input = tables[0]
        self.output = tables[-1]

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        self._shard.look_up(tokens, self.input, self.scale, out)

    def logits(self, states: Tensor, out: Tensor, kernels: Kernels) -> None:
        self.project(states, out)
        self.cap(out, kernels)
        if self.spare_tokens:
            out[:, self.own_tokens :] = -math.inf

    def project(self, states: Tensor, out: Tensor) -> None:
        """Write the logits as they are before any soft cap."""
        self._shard.multiply(states, self.output, out)

    def cap(self, out: Tensor, kernels: Kernels) -> None:
        if self.logit_cap:
            kernels.soft_cap(out, self.logit_cap)

    def _stored_names(self, source: WeightSource) -> list[str]:
        """Return the tables to load: the input's and the output's, or one that serves as both.

        As in transformers, tying stands in for a missing table, but never replaces a stored one.
        """
        names = [self.name, OUTPUT_LAYER]
        if not self.tied:
            return names
        stored = [name for name in names if source.has_table(name)] or [self.name]
        return stored[:1] if stored == names and source.equal_tables(*names) else stored
