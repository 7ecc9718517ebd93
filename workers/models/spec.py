"""A decoder as its config describes it, before any weight is read."""

from dataclasses import dataclass, replace
from typing import Self

from .layers.base import Module, Sublayer
from .layers.embeddings import Embeddings
from .layers.experts import Experts
from .layers.layer import Layer
from .layers.norm import RmsNorm
from .layout import CacheLayout, CacheSpec, StateLayout


@dataclass(frozen=True)
class ModelSpec(Module):
    embeddings: Embeddings
    layers: tuple[Layer, ...]
    final_norm: RmsNorm
    context_tokens: int

    @property
    def vocabulary(self) -> int:
        return self.embeddings.vocabulary

    @property
    def hidden_size(self) -> int:
        return self.embeddings.hidden_size

    @property
    def caches(self) -> dict[int, CacheSpec]:
        """Of the layers that keep one."""
        return {index: spec for index, layer in enumerate(self.layers) if (spec := layer.cache)}

    @property
    def layout(self) -> CacheLayout:
        return CacheLayout.of(self.caches)

    @property
    def states(self) -> StateLayout:
        return StateLayout.of(
            {
                index: module.recurrence
                for index, layer in enumerate(self.layers)
                for module in layer.modules()
                if isinstance(module, Sublayer) and module.recurrence
            }
        )

    @property
    def has_experts(self) -> bool:
        return any(isinstance(module, Experts) for module in self.modules())

    def with_vocabulary(self, size: int) -> Self:
        """A draft model takes its target's."""
        return replace(self, embeddings=replace(self.embeddings, vocabulary=size))
