"""What every part of a decoder has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ....kernels.exchange import Exchange, Rank
from ....kernels.interface import Kernels, PagedKV
from ....kernels.recurrent import Recurrence, RecurrentMetadata, RecurrentState
from ..layout import CacheSpec
from ..loading.source import WeightSource

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class ForwardBatch:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    pages: tuple[PagedKV, ...]  # one for each cache group
    adapters: Tensor | None = None  # [tokens] LoRA slot, or -1
    recurrent_metadata: RecurrentMetadata | None = None  # if the model has recurrent layers


@dataclass
class Workspace:
    """The tensors that layers share. None ever moves, so a forward pass can be recorded."""

    kernels: Kernels
    step_tokens: int
    context_tokens: int
    exchange: Exchange | None = None  # with the other ranks, if there are any
    _tensors: dict[Hashable, Tensor] = field(default_factory=dict)

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """Made once for each key, and kept on the device."""
        if key not in self._tensors:
            self._tensors[key] = make().to(self.kernels.device)
        return self._tensors[key]

    def scratch(self, name: str, columns: int) -> Tensor:
        """Activations, a row for each token of a step. The next layer may overwrite them."""
        size = (self.step_tokens, columns)
        kernels = self.kernels
        return self.shared(
            (name, columns), lambda: torch.zeros(size, dtype=kernels.dtype, device=kernels.device)
        )


@dataclass
class Forward:
    """One pass through the layers.

    A branch leaves its output in `hidden`, and the next norm adds it to `residual` on the way,
    which saves a launch.
    """

    kernels: Kernels
    batch: ForwardBatch
    kv: Callable[[int], tuple[Tensor, PagedKV]]  # a layer's cache, and this step's place in it
    state: Callable[
        [int], tuple[RecurrentState, RecurrentMetadata]
    ]  # the same for a recurrent layer
    residual: Tensor
    hidden: Tensor
    pending: bool = False  # `hidden` has yet to be added to `residual`
    exchange: Exchange | None = None

    def rank_columns(self, x: Tensor) -> Tensor:
        assert self.exchange
        return self.exchange.rank.columns(x)

    def gather(self, own: Tensor, out: Tensor) -> Tensor:
        assert self.exchange
        self.exchange.gather(own, out)
        return out


class Module:
    """Built from a config alone, and given its weights by `load`.

    Attributes that are modules, or tuples of them, are its parts, and load in that order.
    """

    def can_split(self, rank: Rank) -> bool:
        return all(part.can_split(rank) for part in self._parts())

    def split(self, rank: Rank) -> None:
        """Before `load`: become one rank's slice. A sublayer's input and output stay whole."""
        for part in self._parts():
            part.split(rank)

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        for part in self._parts():
            part.load(source, workspace)

    def weight_shapes(self) -> Shapes:
        """Without the biases of linear layers, which only the checkpoint tells."""
        return {k: shape for part in self._parts() for k, shape in part.weight_shapes().items()}

    def modules(self) -> Iterator["Module"]:
        yield self
        for part in self._parts():
            yield from part.modules()

    def _parts(self) -> list["Module"]:
        values = (value if isinstance(value, tuple) else (value,) for value in vars(self).values())
        return [part for parts in values for part in parts if isinstance(part, Module)]


class Sublayer(Module, ABC):
    """A mixer or a feed-forward."""

    @property
    def cache(self) -> CacheSpec | None:
        return None

    @property
    def recurrence(self) -> Recurrence | None:
        """The shape of the state that it keeps for each sequence."""
        return None

    @abstractmethod
    def run(self, x: Tensor, forward: Forward) -> None:
        """Replace `x` with the output. This is recorded, so use only kernels and views."""
