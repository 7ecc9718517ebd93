"""Grouped-query attention over the paged cache, full or windowed, and its variants."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from torch import Tensor

from .....kernels.exchange import Rank
from .....kernels.interface import HeadNorms, Heads, Rotation
from ...layout import CacheSpec
from ...loading.source import WeightSource
from ..base import Forward, Sublayer, Workspace
from ..linear import Linear, Section
from ..norm import RmsNorm
from ..rotary import Rotary
from ..vector import Vector


@dataclass
class Attention(Sublayer):
    """Projects to queries, keys and values, stores the KV, attends, and projects back.

    Variants override `_project` and `_attend`.
    """

    layer: int  # the layer whose cache it uses
    heads: Heads
    scale: float  # multiplies the attention scores
    rotary: Rotary | None
    window: int | None  # the sliding window, or None for full attention
    qkv: Linear
    output: Linear
    # The norms of each query head, then key head, then value head.
    head_norms: tuple[RmsNorm, ...] = ()
    sinks: Vector | None = None  # a logit for each head, which joins the softmax but has no value
    soft_cap: float | None = field(default=None, kw_only=True)  # bounds the scaled scores

    @classmethod
    def like(cls, other: "Attention", **changes: Any) -> Self:
        """Return this variant with the fields of `other`, as `dataclasses.replace` would."""
        return cls(**{each.name: getattr(other, each.name) for each in fields(other)} | changes)

    @property
    def cache(self) -> CacheSpec | None:
        return CacheSpec(self.heads.kv, self.heads.size, self.window, bool(self.heads.latent))

    def can_split(self, rank: Rank) -> bool:
        return rank.can_shard(self.heads.queries, self.heads.kv)

    def split(self, rank: Rank) -> None:
        self._split_projection(rank)
        self.output.split(rank, gathers_inputs=True)
        if self.sinks:
            self.sinks.rank = rank
        queries = len(rank.shard(self.heads.queries))
        kv = len(rank.shard(self.heads.kv))
        self.heads = replace(self.heads, queries=queries, kv=kv)

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._rotation = self.rotary.rotation(workspace) if self.rotary else Rotation(None)
        self._projection = workspace.scratch("qkv", self._projection_width)
        self._attended = workspace.scratch("mixed", self._attended_width)
        self._norms = None
        if self.head_norms:
            weights = [norm.weight for norm in self.head_norms]
            key = weights[1] if len(weights) > 1 else None
            value = weights[2] if len(weights) > 2 else None
            self._norms = HeadNorms(weights[0], key, self.head_norms[0].eps, value)

    def run(self, x: Tensor, forward: Forward) -> None:
        projected = self._projection[
            : x.shape[0]
        ]  # [tokens, (query heads + 2 * KV heads) * head size]
        attended = self._attended[: x.shape[0]]  # [tokens, query heads * head size]
        self._project(x, projected, forward)
        self._attend(projected, attended, forward)
        self.output.run(attended, x, forward)

    @property
    def _projected_heads(self) -> Heads:
        """The heads that `_project` writes at the start of each row."""
        return self.heads

    @property
    def _projection_width(self) -> int:
        return self._projected_heads.width

    @property
    def _attended_width(self) -> int:
        return self.heads.queries * self.heads.size

    @property
    def _sections(self) -> list[Section]:
        """The sections of the outputs of `qkv`, each of which is split across ranks by heads."""
        heads = self.heads
        return [(heads.queries, heads.size), (heads.kv, heads.size), (heads.kv, heads.size)]

    def _split_projection(self, rank: Rank) -> None:
        self.qkv.keep_heads(rank, *self._sections)

    def _project(self, x: Tensor, projected: Tensor, forward: Forward) -> None:
        """Fill each row of `projected` with a token's queries, keys and values."""
        self.qkv.run(x, projected, forward)

    def _attend(self, projected: Tensor, attended: Tensor, forward: Forward) -> None:
        """Norm and rotate the heads, store the KV, and write attention's output to `attended`."""
        kernels = forward.kernels
        heads = self._projected_heads
        positions = forward.batch.positions
        qkv = projected[:, : heads.width]
        queries = projected[:, : heads.queries * heads.size]
        cache, pages = forward.kv(self.layer)
        sinks = self.sinks.values if self.sinks else None
        kernels.rotate_and_store(qkv, heads, positions, self._rotation, cache, pages, self._norms)
        kernels.paged_attention(
            queries, self.heads, self.scale, cache, pages, attended, sinks, self.soft_cap
        )

    def _by_head(self, x: Tensor) -> Tensor:
        """View `[tokens, query heads * size]` as `[tokens, query heads, size]`."""
        return x.unflatten(1, (self.heads.queries, -1))


@dataclass(kw_only=True)
class ProjectionNormedAttention(Attention):
    """Attention that norms all of a token's queries as one vector, and its keys as another.

    The norms need every head, so each rank gathers the whole projection and then takes its heads.
    """

    query_norm: RmsNorm
    key_norm: RmsNorm

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        # With one rank the widths are equal, so this is the same buffer as `_projection`.
        self._all_heads = workspace.scratch("qkv", self.qkv.width)

    def _split_projection(self, rank: Rank) -> None:
        self.qkv.split(rank)

    def _project(self, x: Tensor, projected: Tensor, forward: Forward) -> None:
        all_heads = self._all_heads[: len(x)]
        self.qkv.run(x, all_heads, forward)
        kv_width = self.key_norm.size
        sections = all_heads.split([self.query_norm.size, kv_width, kv_width], 1)
        self.query_norm.run(sections[0], forward)
        self.key_norm.run(sections[1], forward)
        if forward.exchange:
            size = self.heads.size
            counts = [count for count, _ in self._sections]
            targets = projected.unflatten(1, (-1, size)).split(counts, 1)
            for section, target in zip(sections, targets, strict=True):
                heads = section.unflatten(1, (-1, size))
                shard = forward.exchange.rank.shard(heads.shape[1])
                forward.kernels.copy_heads(heads[:, shard.start : shard.stop], target)


class GatedAttention(Attention):
    """Attention with a sigmoid gate on each head's output.

    `qkv` gives the keys, the values, and then each head's query and gate. It writes them after a
    gap, into which the queries are copied, so a row is: queries, keys, values, query-gate pairs.
    """

    @property
    def _projection_width(self) -> int:
        return self.heads.width + 2 * self._attended_width

    @property
    def _sections(self) -> list[Section]:
        return [*super()._sections[1:], (self.heads.queries, 2 * self.heads.size)]

    def _project(self, x: Tensor, projected: Tensor, forward: Forward) -> None:
        queries = projected[:, : self._attended_width]
        self.qkv.run(x, projected[:, self._attended_width :], forward)
        forward.kernels.copy_heads(
            self._queries_and_gates(projected)[:, :, 0], self._by_head(queries)
        )

    def _attend(self, projected: Tensor, attended: Tensor, forward: Forward) -> None:
        super()._attend(projected, attended, forward)
        forward.kernels.gate_heads(
            self._queries_and_gates(projected)[:, :, 1], self._by_head(attended)
        )

    def _queries_and_gates(self, projected: Tensor) -> Tensor:
        """Return the query-gate pairs, as `[tokens, query heads, 2, head size]`."""
        return self._by_head(projected[:, self.heads.width :]).unflatten(2, (2, -1))


class KeysAsValuesAttention(Attention):
    """Attention with no value projection: values are the keys before any norm or rotation."""

    @property
    def _sections(self) -> list[Section]:
        return super()._sections[:2]

    def _project(self, x: Tensor, projected: Tensor, forward: Forward) -> None:
        width = self.heads.kv * self.heads.size
        self.qkv.run(x, projected[:, :-width], forward)
        forward.kernels.copy_heads(
            projected[:, None, -2 * width : -width], projected[:, None, -width:]
        )


class SharedKvAttention(Attention):
    """Attention that projects only queries, and reads the KV that an earlier `layer` stored."""

    @property
    def cache(self) -> CacheSpec | None:
        return None

    @property
    def _projected_heads(self) -> Heads:
        return replace(self.heads, kv=0)

    @property
    def _sections(self) -> list[Section]:
        return super()._sections[:1]
