"""Multi-head latent attention (MLA), which caches one latent and one rotary key for all heads.

Usually the latent is not expanded to keys and values. The key half of that expansion is absorbed
into the queries, and the value half is applied to attention's output. Where prefill and decoding
both work this way, they give the same bits. A back end that does not promise that may take a step's
last sequences, if they are long prefills, through `Kernels.expanded_attention`.
"""

from dataclasses import dataclass, field, replace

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
    def can_expand(self) -> bool:
        """Whether `Kernels.expanded_attention` can run this layer."""
        return self.expansion.key_size <= self.heads.latent and not (self.sinks or self.soft_cap)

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
        first, absorbed = self._first_expanded(forward, len(x))
        nope, latent_queries = queries[..., :nope_size], out[:, :-1, rope_size:]
        from_queries = self.expansion.from_queries
        kernels.linear_heads(nope[:absorbed], from_queries, latent_queries[:absorbed])
        if first is not None:
            kernels.copy_heads(nope[absorbed:], latent_queries[absorbed:, :, :nope_size])
        # The last head is the one that is cached.
        kernels.copy_heads(key[:, None], out[:, -1:, :rope_size])
        kernels.rms_norm(
            latent, self.latent_norm.weight, self.latent_norm.eps, out[:, -1, rope_size:]
        )

    def _attend(self, projected: Tensor, attended: Tensor, forward: Forward) -> None:
        kernels, heads, expansion = forward.kernels, self.heads, self.expansion
        first, absorbed = self._first_expanded(forward, len(projected))
        latents = self._latents[:absorbed]  # [tokens, heads * latent]
        if first is None:
            super()._attend(projected, latents, forward)
        else:
            cache, pages = forward.kv(self.layer)
            positions = forward.batch.positions
            kernels.rotate_and_store(
                projected, heads, positions, self._rotation, cache, pages, self._norms
            )
            queries = projected[:, : heads.queries * heads.size]
            starts, lengths = pages.starts[: first + 1], pages.lengths[:first]
            earlier = replace(pages, starts=starts, lengths=lengths)
            kernels.paged_attention(queries[:absorbed], heads, self.scale, cache, earlier, latents)
            matrices = expansion.from_queries, expansion.to_values
            kernels.expanded_attention(
                queries, heads, self.scale, cache, pages, first, matrices, attended
            )
        values = self._by_head(attended[:absorbed])
        kernels.linear_heads(self._by_head(latents), expansion.to_values, values)

    def _first_expanded(self, forward: Forward, tokens: int) -> tuple[int | None, int]:
        """Return the first sequence that is expanded, if any is, and the tokens that are not."""
        _, pages = forward.kv(self.layer)
        first = forward.kernels.first_expanded(self.heads, pages) if self.can_expand else None
        if first is None:
            return None, tokens
        assert pages.host_sizes
        return first, sum(count for count, _ in pages.host_sizes[:first])
