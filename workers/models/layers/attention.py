"""Grouped-query attention over the paged cache, full or windowed."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ....kernels.interface import HeadNorms, Heads
from ..layout import CacheSpec
from ..loading.source import WeightSource
from .base import Forward, Sublayer, Workspace
from .linear import Linear
from .norm import RmsNorm
from .rotary import Rotary


@dataclass
class Attention(Sublayer):
    layer: int  # whose cache it uses
    heads: Heads
    scale: float
    rotary: Rotary
    window: int | None
    qkv: Linear
    output: Linear
    head_norms: tuple[RmsNorm, RmsNorm] | None = None  # of queries and of keys

    @property
    def cache(self) -> CacheSpec | None:
        return CacheSpec(self.heads.kv, self.heads.size, self.window)

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        super().load(source, workspace)
        table = partial(self.rotary.table, workspace.context_tokens)
        self._angles = workspace.shared(self.rotary, table)
        self._qkv = workspace.scratch("qkv", self.qkv.matrix.outputs)
        self._mixed = workspace.scratch("mixed", self.output.inputs)
        self._norms = None
        if self.head_norms:
            query, key = self.head_norms
            self._norms = HeadNorms(query.weight, key.weight, query.eps)

    def run(self, x: Tensor, forward: Forward) -> None:
        kernels, heads, positions = forward.kernels, self.heads, forward.batch.positions
        qkv, mixed = self._qkv[: x.shape[0]], self._mixed[: x.shape[0]]
        queries = qkv[:, : heads.queries * heads.size]
        cache, pages = forward.kv(self.layer)
        self.qkv.run(x, qkv, forward)
        kernels.rotate_and_store(qkv, heads, positions, self._angles, cache, pages, self._norms)
        kernels.paged_attention(queries, heads, self.scale, cache, pages, mixed)
        self.output.run(mixed, x, forward)
