"""A decoder as its config describes it, before any weight is read."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Self

from ...kernels.exchange import Rank
from .checkpoint import ModelError
from .heads.base import HeadSpec
from .layers.base import Module, Sublayer
from .layers.embeddings import Embeddings
from .layers.experts import Experts
from .layers.layer import Layer
from .layers.norm import RmsNorm
from .layout import CacheLayout, CacheSpec, StateLayout

_MAX_RANKS = 64


@dataclass(frozen=True)
class ImageUse:
    """What a decoder does with an image's tokens, besides taking features for their embeddings."""

    # Under M-RoPE, the axis that turns each rotary pair: 0 for time, 1 for rows and 2 for columns.
    rotary_axes: tuple[int, ...] = ()
    deepstack_layers: int = 0  # each of this many first layers adds more features to its output
    # The cache groups, by their windows, in which an image's tokens all see each other.
    two_way_windows: tuple[int | None, ...] = ()
    pad_token_id: int | None = None  # looked up in their place, for per-layer embeddings


@dataclass(frozen=True)
class ModelSpec(Module):
    """A decoder's modules without their weights. `Decoder` loads a copy of them."""

    embeddings: Embeddings
    layers: tuple[Layer, ...]
    final_norm: RmsNorm
    context_tokens: int
    image_use: ImageUse | None = field(default=None, kw_only=True)  # None if it takes no images
    head: HeadSpec | None = field(default=None, kw_only=True)  # drafts for it, if anything does

    @property
    def vocabulary(self) -> int:
        """The number of logits, which includes any that are kept for adapters' new tokens."""
        return self.embeddings.vocabulary

    @property
    def hidden_size(self) -> int:
        return self.embeddings.hidden_size

    @property
    def caches(self) -> dict[int, CacheSpec]:
        """What each layer that uses the KV cache stores there, by the layer's number."""
        return {index: layer.cache for index, layer in enumerate(self.layers) if layer.cache}

    @property
    def layout(self) -> CacheLayout:
        return CacheLayout.of(self.caches)

    @property
    def states(self) -> StateLayout:
        """The layout of the recurrent layers' state."""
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

    @property
    def tensor_parallel_sizes(self) -> list[int]:
        """The numbers of ranks that the model can be split across."""
        return [size for size in range(1, _MAX_RANKS + 1) if self.can_split(Rank(0, size))]

    def check_ranks(self, size: int, name: str) -> None:
        """Raise `ModelError` unless the model, called `name`, can be split across `size` ranks."""
        if not self.can_split(Rank(0, size)):
            possible = ", ".join(map(str, self.tensor_parallel_sizes))
            raise ModelError(
                f"tensor_parallel_size is {size}, but the heads of model {name!r} cannot be shared "
                f"evenly among so many ranks; possible sizes: {possible}"
            )

    def slice_of(self, rank: Rank) -> Self:
        """Return one rank's slice of the model.

        Its `caches` and `states` are that rank's, while its `weight_shapes` stay those on disk.
        """
        if rank.size == 1:
            return self
        sliced = replace(self, layers=tuple(map(deepcopy, self.layers)))
        sliced.split(rank)
        return sliced

    def with_vocabulary(self, size: int, spare: int = 0) -> Self:
        """Return the model with `size` tokens, and room for `spare` more that adapters may add.

        A draft model takes its target's numbers.
        """
        embeddings = replace(self.embeddings, vocabulary=size + spare, spare_tokens=spare)
        return replace(self, embeddings=embeddings)
