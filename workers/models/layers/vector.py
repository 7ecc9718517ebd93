"""A weight that a kernel takes as it is."""

from dataclasses import dataclass, field

from ....kernels.exchange import Rank
from ..loading.source import WeightSource
from .base import Module, Shapes, Workspace


@dataclass
class Vector(Module):
    name: str
    size: int
    rank: Rank = field(default_factory=Rank)  # whose share it holds

    def weight_shapes(self) -> Shapes:
        return {self.name: (self.size,)}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        share = self.rank.share(self.size)
        self.values = source.vector(self.name, self.size)[share.start : share.stop].clone()
