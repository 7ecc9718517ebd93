"""A one-dimensional weight that is handed to a kernel as it is."""

from dataclasses import dataclass, field

from ....kernels.exchange import Rank
from ..loading.source import WeightSource
from .base import Module, Shapes, Workspace


@dataclass
class Vector(Module):
    """A float32 vector from the checkpoint, or one rank's slice of it."""

    name: str
    size: int
    rank: Rank = field(default_factory=Rank)  # the rank whose slice it holds

    def weight_shapes(self) -> Shapes:
        return {self.name: (self.size,)}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        shard = self.rank.shard(self.size)
        self.values = source.vector(self.name, self.size)[shard.start : shard.stop].clone()
