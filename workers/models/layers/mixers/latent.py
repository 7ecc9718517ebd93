"""Multi-head latent attention (MLA), which caches one latent and one rotary key for all heads.

The latent is never expanded to keys and values. The key half of that expansion is absorbed into the
queries, and the value half is applied to attention's output. Prefill and decoding both work this
way, so they give the same bits.
"""

from dataclasses import dataclass, field

from torch import Tensor

from .....kernels.exchange import Rank
from ...loading.source import WeightSource
from ..base import Forward, Module, Shapes, Workspace
from ..linear import Linear, rank_rows
from ..norm import RmsNorm
from .attention import Attention


@dataclass
class Expansion(Module):
    """The projection from a latent to each head's key and value (`kv_b_proj`).

    It is not a `Linear`, so no adapter can target it.
    """

    name: str
    heads: int
    latent: int
    key_size: int  # without the rotary part
    value_size: int
    rank: Rank = field(default_factory=Rank)  # the rank whose heads it holds

    def weight_shapes(self) -> Shapes:
        outputs = self.heads * (self.key_size + self.value_size)
        return {f"{self.name}.weight": (outputs, self.latent)}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        kernels = workspace.kernels
        size = self.key_size + self.value_size
        rows = rank_rows(self.rank, (self.heads, size))
        weight = source.dense(self.name, self.heads * size, self.latent, rows)
        by_head = weight.unflatten(0, (-1, size))  # [heads, key size + value size, latent]
        keys, values = by_head.tensor_split([self.key_size], 1)
        self.from_queries = kernels.stack(map(kernels.pack, keys.mT), len(by_head))
        self.to_values = kernels.stack(map(kernels.pack, values), len(by_head))


@dataclass(kw_only=True)
class LatentAttention(Attention):
    """Attention in which each query head, and the one cached head, is a rotary part and a latent.

    `qkv` gives the queries, the latent and the rotary key. If there is a `query_up`, it gives the
    queries in compressed form, which that norm and projection expand.
    """

    query_up: tuple[RmsNorm, Linear] | None
    latent_norm: RmsNorm
    expansion: Expansion

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._qkv_output = workspace.scratch("narrow_qkv", self.qkv.width)
        self._latents = workspace.scratch("mixed_latents", self.heads.queries * self.heads.latent)
        if self.query_up:
            self._queries = workspace.scratch("queries", self.query_up[1].width)

    @property
    def _attended_width(self) -> int:
        return self.heads.queries * self.expansion.value_size

    def _split_projection(self, rank: Rank) -> None:
        """Split only the queries by heads, since every rank needs and caches the whole latent."""
        # Repeating this projection saves a gather, and it is small if it compresses the queries.
        if not (rank.splits_sums and self.query_up):
            self.qkv.split(rank)
        self.expansion.rank = rank
        if self.query_up:
            _, query_up = self.query_up
            count = self.heads.queries
            query_up.keep_heads(rank, (count, query_up.width // count))

    def _project(self, x: Tensor, projected: Tensor, forward: Forward) -> None:
        kernels = forward.kernels
        heads = self.heads
        qkv = self._qkv_output[: x.shape[0]]
        rope_size = heads.size - heads.latent
        nope_size = self.expansion.key_size
        self.qkv.run(x, qkv, forward)
        queries, latent, key = qkv.tensor_split([-heads.size, -rope_size], 1)
        if self.query_up:
            norm, query_up = self.query_up
            compressed = queries
            queries = self._queries[: len(x)]
            norm.run(compressed, forward)
            query_up.run(compressed, queries, forward)
        elif forward.exchange:
            queries = forward.rank_columns(queries)

        queries = self._by_head(queries)  # [tokens, heads, nope size + rope size]
        out = projected.unflatten(1, (-1, heads.size))  # [tokens, heads + 1, rope size + latent]
        kernels.copy_heads(queries[..., nope_size:], out[:, :-1, :rope_size])
        kernels.linear_heads(
            queries[..., :nope_size], self.expansion.from_queries, out[:, :-1, rope_size:]
        )
        # The last head is the one that is cached.
        kernels.copy_heads(key[:, None], out[:, -1:, :rope_size])
        kernels.rms_norm(
            latent, self.latent_norm.weight, self.latent_norm.eps, out[:, -1, rope_size:]
        )

    def _attend(self, projected: Tensor, attended: Tensor, forward: Forward) -> None:
        latents = self._latents[: projected.shape[0]]  # [tokens, heads * latent]
        super()._attend(projected, latents, forward)
        to_values = self.expansion.to_values
        forward.kernels.linear_heads(self._by_head(latents), to_values, self._by_head(attended))
