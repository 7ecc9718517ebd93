"""A weight that a kernel takes as it is."""

from dataclasses import dataclass

from ..loading.source import WeightSource
from .base import Module, Shapes, Workspace


@dataclass
class Vector(Module):
    name: str
    size: int

    def weight_shapes(self) -> Shapes:
        return {self.name: (self.size,)}

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        self.values = source.vector(self.name, self.size)
