"""The base classes of a decoder's modules, and the state that a forward pass gives them."""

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

Shapes = dict[str, tuple[int, ...]]  # tensors' shapes, by their names in the checkpoint


@dataclass(frozen=True)
class ForwardBatch:
    """The inputs of one forward pass. The tokens of all sequences lie end to end."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    pages: tuple[PagedKV, ...]  # the block tables and slots of each cache group
    adapters: Tensor | None = None  # [tokens] each token's LoRA slot, or -1 for none
    recurrent_metadata: RecurrentMetadata | None = None  # if the model has recurrent layers


@dataclass
class Workspace:
    """The tensors that layers share. They never move, so a forward pass can be recorded."""

    kernels: Kernels
    step_tokens: int  # the most tokens in one forward pass
    context_tokens: int
    exchange: Exchange | None = None  # connects this rank to the others, if there are any
    _tensors: dict[Hashable, Tensor] = field(default_factory=dict)

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """Return the tensor for `key`, on the device. `make` is called only the first time."""
        if key not in self._tensors:
            self._tensors[key] = make().to(self.kernels.device)
        return self._tensors[key]

    def scratch(self, name: str, columns: int) -> Tensor:
        """Return a `[step_tokens, columns]` buffer, which every layer that asks for it shares."""
        size = (self.step_tokens, columns)
        kernels = self.kernels
        return self.shared(
            (name, columns), lambda: torch.zeros(size, dtype=kernels.dtype, device=kernels.device)
        )


@dataclass
class Forward:
    """The state of one forward pass, which each layer is handed in turn.

    A branch leaves its output in `hidden`, and the next norm adds it to `residual` in the same
    kernel, which saves a launch.
    """

    kernels: Kernels
    batch: ForwardBatch
    # Each of these takes a layer's number, and returns its storage and this step's indices into it.
    kv: Callable[[int], tuple[Tensor, PagedKV]]
    state: Callable[[int], tuple[RecurrentState, RecurrentMetadata]]
    residual: Tensor  # [tokens, hidden size]
    hidden: Tensor  # [tokens, hidden size]
    residual_pending: bool = False  # whether `hidden` has yet to be added to `residual`
    exchange: Exchange | None = None

    def rank_columns(self, x: Tensor) -> Tensor:
        """Return a view of the columns of `x` that this rank computes."""
        assert self.exchange
        return self.exchange.rank.columns(x)

    def gather(self, shard: Tensor, out: Tensor) -> Tensor:
        """Fill `out` with every rank's columns, given this rank's in `shard`, and return it."""
        assert self.exchange
        self.exchange.gather(shard, out)
        return out


class Module:
    """A part of a model. It is built from the config alone, and `load` gives it its weights.

    Attributes that are modules, or tuples of modules, are its children, and load in that order.
    """

    def can_split(self, rank: Rank) -> bool:
        """Return whether the module can be split across `rank.size` tensor-parallel ranks."""
        return all(child.can_split(rank) for child in self._children())

    def split(self, rank: Rank) -> None:
        """Become one rank's slice, before `load`. A sublayer's input and output stay whole."""
        for child in self._children():
            child.split(rank)

    def load(self, source: WeightSource, workspace: Workspace) -> None:
        """Read the weights from `source`, and take buffers from `workspace`."""
        for child in self._children():
            child.load(source, workspace)

    def weight_shapes(self) -> Shapes:
        """Return the shapes of the tensors that `load` reads.

        Linear layers' biases are left out, since only the checkpoint tells whether they exist.
        """
        return {
            name: shape
            for child in self._children()
            for name, shape in child.weight_shapes().items()
        }

    def modules(self) -> Iterator["Module"]:
        """Yield this module and all those below it."""
        yield self
        for child in self._children():
            yield from child.modules()

    def _children(self) -> list["Module"]:
        children = []
        for value in vars(self).values():
            candidates = value if isinstance(value, tuple) else (value,)
            children += [child for child in candidates if isinstance(child, Module)]
        return children


class Sublayer(Module, ABC):
    """A token mixer (attention or a recurrent layer) or a feed-forward (an MLP or experts)."""

    @property
    def cache(self) -> CacheSpec | None:
        """What the sublayer stores in the KV cache for each token, if anything."""
        return None

    @property
    def recurrence(self) -> Recurrence | None:
        """The shape of the recurrent state that the sublayer keeps for a sequence, if any."""
        return None

    @abstractmethod
    def run(self, x: Tensor, forward: Forward) -> None:
        """Overwrite `x`, which is `[tokens, hidden size]`, with the sublayer's output.

        The pass is recorded and replayed, so use only kernels and views, and no other torch
        operation.
        """
