"""Grouped-query attention over the paged cache, full or windowed, and its variants."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from torch import Tensor

from ....kernels.exchange import Rank
from ....kernels.interface import HeadNorms, Heads, Rotation
from ..layout import CacheSpec
from ..loading.source import WeightSource
from .base import Forward, Sublayer, Workspace
from .linear import Linear, Section
from .norm import RmsNorm
from .rotary import Rotary
from .vector import Vector


@dataclass
class Attention(Sublayer):
    layer: int  # whose cache it uses
    heads: Heads
    scale: float
    rotary: Rotary | None
    window: int | None
    qkv: Linear
    output: Linear
    head_norms: tuple[RmsNorm, ...] = ()  # of queries, then of keys, then of values
    sinks: Vector | None = None  # a logit for each head, which takes attention and gives nothing

    @classmethod
    def like(cls, other: "Attention", **changes: Any) -> Self:
        """`dataclasses.replace`, into a variant."""
        return cls(**{field.name: getattr(other, field.name) for field in fields(other)} | changes)

    @property
    def cache(self) -> CacheSpec | None:
        return CacheSpec(self.heads.kv, self.heads.size, self.window, bool(self.heads.latent))

    def can_split(self, rank: Rank) -> bool:
        return rank.can_share(self.heads.queries, self.heads.kv)

    def split(self, rank: Rank) -> None:
        self._split_projection(rank)
        self.output.split(rank, gathers_inputs=True)
        if self.sinks:
            self.sinks.rank = rank
        queries = len(rank.share(self.heads.queries))
        kv = len(rank.share(self.heads.kv))
        self.heads = replace(self.heads, queries=queries, kv=kv)

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._rotation = self.rotary.rotation(workspace) if self.rotary else Rotation(None)
        self._row = workspace.scratch("qkv", self._row_width)
        self._mixed = workspace.scratch("mixed", self._mixed_width)
        self._norms = None
        if self.head_norms:
            query, *others = (norm.weight for norm in self.head_norms)
            key, value = [*others, None, None][:2]
            self._norms = HeadNorms(query, key, self.head_norms[0].eps, value)

    def run(self, x: Tensor, forward: Forward) -> None:
        row = self._row[: x.shape[0]]
        mixed = self._mixed[: x.shape[0]]
        self._project(x, row, forward)
        self._attend(row, mixed, forward)
        self.output.run(mixed, x, forward)

    @property
    def _projected(self) -> Heads:
        """The heads that `_project` leaves at the start of a row."""
        return self.heads

    @property
    def _row_width(self) -> int:
        return self._projected.width

    @property
    def _mixed_width(self) -> int:
        return self.heads.queries * self.heads.size

    @property
    def _sections(self) -> list[Section]:
        """Of the outputs of `qkv`."""
        heads = self.heads
        return [(heads.queries, heads.size), (heads.kv, heads.size), (heads.kv, heads.size)]

    def _split_projection(self, rank: Rank) -> None:
        self.qkv.keep_heads(rank, *self._sections)

    def _project(self, x: Tensor, row: Tensor, forward: Forward) -> None:
        self.qkv.run(x, row, forward)

    def _attend(self, row: Tensor, mixed: Tensor, forward: Forward) -> None:
        kernels = forward.kernels
        heads = self._projected
        positions = forward.batch.positions
        qkv = row[:, : heads.width]
        queries = row[:, : heads.queries * heads.size]
        cache, pages = forward.kv(self.layer)
        sinks = self.sinks.values if self.sinks else None
        kernels.rotate_and_store(qkv, heads, positions, self._rotation, cache, pages, self._norms)
        kernels.paged_attention(queries, self.heads, self.scale, cache, pages, mixed, sinks)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads.queries, -1))


@dataclass(kw_only=True)
class ProjectionNormedAttention(Attention):
    """Norms all of a token's queries as one vector, and its keys as another."""

    query_norm: RmsNorm
    key_norm: RmsNorm

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        self._all_heads = workspace.scratch("qkv", self.qkv.width)  # with one rank, the row itself

    def _split_projection(self, rank: Rank) -> None:
        self.qkv.split(rank)

    def _project(self, x: Tensor, row: Tensor, forward: Forward) -> None:
        all_heads = self._all_heads[: len(x)]
        self.qkv.run(x, all_heads, forward)
        sections = all_heads.split([self.query_norm.size, *[self.key_norm.size] * 2], 1)
        self.query_norm.run(sections[0], forward)
        self.key_norm.run(sections[1], forward)
        if forward.exchange:
            size = self.heads.size
            counts = [count for count, _ in self._sections]
            targets = row.unflatten(1, (-1, size)).split(counts, 1)
            for section, own in zip(sections, targets, strict=True):
                heads = section.unflatten(1, (-1, size))
                share = forward.exchange.rank.share(heads.shape[1])
                forward.kernels.copy_heads(heads[:, share.start : share.stop], own)


class GatedAttention(Attention):
    """`qkv` gives the keys, the values, and then each head's query and the gate of its output."""

    @property
    def _row_width(self) -> int:
        return self.heads.width + 2 * self._mixed_width

    @property
    def _sections(self) -> list[Section]:
        return [*super()._sections[1:], (self.heads.queries, 2 * self.heads.size)]

    def _project(self, x: Tensor, row: Tensor, forward: Forward) -> None:
        queries = row[:, : self._mixed_width]
        projected = row[:, self._mixed_width :]
        self.qkv.run(x, projected, forward)
        forward.kernels.copy_heads(self._pairs(row)[:, :, 0], self._by_head(queries))

    def _attend(self, row: Tensor, mixed: Tensor, forward: Forward) -> None:
        super()._attend(row, mixed, forward)
        forward.kernels.gate_heads(self._pairs(row)[:, :, 1], self._by_head(mixed))

    def _pairs(self, row: Tensor) -> Tensor:
        return self._by_head(row[:, self.heads.width :]).unflatten(2, (2, -1))


class KeysAsValuesAttention(Attention):
    """`qkv` gives no values: they start as copies of the keys, before any norm or rotation."""

    @property
    def _sections(self) -> list[Section]:
        return super()._sections[:2]

    def _project(self, x: Tensor, row: Tensor, forward: Forward) -> None:
        width = self.heads.kv * self.heads.size
        self.qkv.run(x, row[:, :-width], forward)
        forward.kernels.copy_heads(row[:, None, -2 * width : -width], row[:, None, -width:])


class SharedKvAttention(Attention):
    """`qkv` gives only queries, which read what an earlier `layer` has cached."""

    @property
    def cache(self) -> CacheSpec | None:
        return None

    @property
    def _projected(self) -> Heads:
        return replace(self.heads, kv=0)

    @property
    def _sections(self) -> list[Section]:
        return super()._sections[:1]
