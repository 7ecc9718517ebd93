"""Multi-head latent attention, which caches one latent and one rotary key for all heads.

The latent is never expanded to keys and values. The two halves of that expansion multiply the
queries and the results instead, in prefill as in decoding, so both give the same bits.
"""

from dataclasses import dataclass, field

from torch import Tensor

from ....kernels.exchange import Rank
from ..loading.source import WeightSource
from .attention import Attention
from .base import Forward, Module, Shapes, Workspace
from .linear import Linear, rank_rows
from .norm import RmsNorm


@dataclass
class Expansion(Module):
    """From a latent to each head's key and value. It is no `Linear`, so it takes no adapter."""

    name: str
    heads: int
    latent: int
    key_size: int  # without the rotary part
    value_size: int
    rank: Rank = field(default_factory=Rank)  # whose heads it holds

    def weight_shapes(self) -> Shapes:
        outputs = self.heads * (self.key_size + self.value_size)
        return {f"{self.name}.weight": (outputs, self.latent)}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        [shape] = self.weight_shapes().values()
        kernels = workspace.kernels
        outputs = shape[0]
        size = self.key_size + self.value_size
        own = source.dense(
            self.name, outputs, self.latent, rank_rows(self.rank, (self.heads, size))
        )
        by_head = own.unflatten(0, (-1, size))
        keys, values = by_head.tensor_split([self.key_size], 1)
        self.from_queries = kernels.stack(map(kernels.pack, keys.mT), len(by_head))
        self.to_values = kernels.stack(map(kernels.pack, values), len(by_head))


@dataclass(kw_only=True)
class LatentAttention(Attention):
    """A head, of a query or in the cache, is its rotary part and then its latent.

    `qkv` gives the queries, or what `widen_queries` makes them from, the latent and the rotary key.
    """

    query_up: tuple[RmsNorm, Linear] | None
    latent_norm: RmsNorm
    expansion: Expansion

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._narrow = workspace.scratch("narrow_qkv", self.qkv.width)
        self._latents = workspace.scratch("mixed_latents", self.heads.queries * self.heads.latent)
        if self.query_up:
            self._queries = workspace.scratch("queries", self.query_up[1].width)

    @property
    def _mixed_width(self) -> int:
        return self.heads.queries * self.expansion.value_size

    def _split_projection(self, rank: Rank) -> None:
        """Every rank needs the whole latent, and caches it."""
        self.qkv.split(rank)
        self.expansion.rank = rank
        if self.query_up:
            widen = self.query_up[1]
            count = self.heads.queries
            widen.keep_heads(rank, (count, widen.width // count))

    def _project(self, x: Tensor, row: Tensor, forward: Forward) -> None:
        kernels = forward.kernels
        heads = self.heads
        narrow = self._narrow[: x.shape[0]]
        turned = heads.size - heads.latent
        plain = self.expansion.key_size
        self.qkv.run(x, narrow, forward)
        queries, latent, key = narrow.tensor_split([-heads.size, -turned], 1)
        if self.query_up:
            norm, widen = self.query_up
            narrow = queries
            queries = self._queries[: len(x)]
            norm.run(narrow, forward)
            widen.run(narrow, queries, forward)
        elif forward.exchange:
            queries = forward.rank_columns(queries)

        queries = self._by_head(queries)
        out = row.unflatten(1, (-1, heads.size))
        kernels.copy_heads(queries[..., plain:], out[:, :-1, :turned])
        kernels.linear_heads(
            queries[..., :plain], self.expansion.from_queries, out[:, :-1, turned:]
        )
        kernels.copy_heads(key[:, None], out[:, -1:, :turned])
        kernels.rms_norm(latent, self.latent_norm.weight, self.latent_norm.eps, out[:, -1, turned:])

    def _attend(self, row: Tensor, mixed: Tensor, forward: Forward) -> None:
        latents = self._latents[: row.shape[0]]
        super()._attend(row, latents, forward)
        to_values = self.expansion.to_values
        forward.kernels.linear_heads(self._by_head(latents), to_values, self._by_head(mixed))
