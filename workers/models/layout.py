"""How a model's layers share one pool of blocks, and one of recurrent states."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from ...kernels.interface import SCALE_BYTES
from ...kernels.recurrent import Recurrence


@dataclass(frozen=True)
class CacheSpec:
    """What a layer keeps of each token, and for how long."""

    kv_heads: int
    head_size: int
    window: int | None = None
    latent: bool = False  # one vector serves as both key and value

    @property
    def token_values(self) -> int:
        return (1 if self.latent else 2) * self.kv_heads * self.head_size


class Place(NamedTuple):
    """Where a layer lies in the blocks of its group. `start` and `stop` count a token's values."""

    group: int
    level: int
    start: int
    stop: int


@dataclass(frozen=True)
class CacheLayout:
    """Layers with equal windows form groups of equal size, so any block serves any group.

    A block is a stack of levels. A level fits the widest layer, or several narrower ones.
    """

    depth: int  # levels in a block
    level_values: int  # for each token
    windows: tuple[int | None, ...]  # of each group, full attention first
    places: Mapping[int, Place]  # by layer

    @classmethod
    def of(cls, specs: Mapping[int, CacheSpec], scaled: bool = False) -> Self:
        """A `scaled` cache is of int8, and its scales count among its values."""
        if not specs:  # blocks hold nothing, and still name the prefixes
            return cls(0, 0, (None,), {})
        widths = {i: s.token_values + scaled * SCALE_BYTES * s.kv_heads for i, s in specs.items()}
        # Layers that would share a level without their scales must still fit it with them.
        widest = max(spec.token_values for spec in specs.values())
        level_values = max(widest // spec.token_values * widths[i] for i, spec in specs.items())
        levels: dict[int | None, list[dict[int, range]]] = {}  # by window
        for layer, spec in specs.items():
            stack = levels.setdefault(spec.window, [{}])
            start = sum(map(len, stack[-1].values()))
            if start + widths[layer] > level_values:
                stack.append({})
                start = 0
            stack[-1][layer] = range(start, start + widths[layer])

        depth = min(map(len, levels.values()))
        windows: list[int | None] = []
        places = {}
        for window in sorted(levels, key=lambda window: window is not None):
            for rank, level in enumerate(levels[window]):
                if rank % depth == 0:
                    windows.append(window)
                for layer, values in level.items():
                    places[layer] = Place(len(windows) - 1, rank % depth, values.start, values.stop)
        return cls(depth, level_values, tuple(windows), places)

    def block_values(self, block_size: int) -> int:
        return self.depth * self.level_values * block_size

    def layer_cache(self, pool: Tensor, layer: int) -> Tensor:
        """A layer's `[blocks, values]` of the pool."""
        _, level, start, stop = self.places[layer]
        block_size = pool.shape[2] // self.level_values
        return pool[level, :, start * block_size : stop * block_size]


@dataclass(frozen=True)
class StateLayout:
    """A slot holds one sequence's state in all recurrent layers, and a log row one draft's inputs.

    Both are float32, `[layers, values]`. A model without such layers has sizes of 0.
    """

    levels: Mapping[int, int]  # by layer
    state_values: int
    log_values: int

    @classmethod
    def of(cls, shapes: Mapping[int, Recurrence]) -> Self:
        return cls(
            {layer: level for level, layer in enumerate(shapes)},
            max((shape.state_values for shape in shapes.values()), default=0),
            max((shape.log_values for shape in shapes.values()), default=0),
        )

    @property
    def slot_bytes(self) -> int:
        return 4 * len(self.levels) * self.state_values

    @property
    def row_bytes(self) -> int:
        return 4 * len(self.levels) * self.log_values
