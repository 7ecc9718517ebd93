"""Lays out a model's layers in the pool of KV blocks, and in the pool of recurrent states."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from ...kernels.interface import SCALE_BYTES
from ...kernels.recurrent import Recurrence

_ALIGNMENT = 8  # in values for a token, so that every part of a block starts a cache line


@dataclass(frozen=True)
class CacheSpec:
    """What a layer stores in the KV cache for each token, and for how long."""

    kv_heads: int
    head_size: int
    window: int | None = None  # the sliding window, or None for full attention
    latent: bool = False  # one vector serves as both key and value

    @property
    def token_values(self) -> int:
        """The number of values stored for each token."""
        return (1 if self.latent else 2) * self.kv_heads * self.head_size


def stored_values(spec: CacheSpec, scaled: bool) -> int:
    """Return what a layer takes in the cache for each token. A `scaled` cache is int8."""
    return spec.token_values + (SCALE_BYTES * spec.kv_heads if scaled else 0)


class LayerLocation(NamedTuple):
    """Where a layer's KV lies: its cache group, and its level and range within a block.

    `start` and `stop` count the values of one token.
    """

    group: int
    level: int
    start: int
    stop: int


@dataclass(frozen=True)
class CacheLayout:
    """How the layers' KV is packed into blocks that all have one size.

    Layers with the same window form cache groups, each with its own block table. A block holds some
    tokens' KV for one group, as a stack of `depth` levels. A level fits the widest layer, or
    several narrower ones. Every group has the same depth, so any free block can serve any group.
    """

    depth: int  # levels in a block
    level_values: int  # the values that a level holds for each token
    windows: tuple[int | None, ...]  # each group's window, full attention first
    locations: Mapping[int, LayerLocation]  # by layer

    @classmethod
    def of(cls, specs: Mapping[int, CacheSpec], scaled: bool = False) -> Self:
        """Lay out these layers. A `scaled` cache is int8, and stores scales among its values."""
        # Without attention, blocks hold nothing, but their hashes still identify prefixes.
        if not specs:
            return cls(0, 0, (None,), {})
        widths = {layer: stored_values(spec, scaled) for layer, spec in specs.items()}
        # Layers that would share a level without their scales must still fit it with them.
        widest = max(spec.token_values for spec in specs.values())
        level_values = max(
            widest // spec.token_values * widths[layer] for layer, spec in specs.items()
        )
        # For each window, its levels; each maps layers to their ranges.
        levels: dict[int | None, list[dict[int, range]]] = {}
        for layer, spec in specs.items():
            stack = levels.setdefault(spec.window, [{}])
            start = sum(map(len, stack[-1].values()))
            if start + widths[layer] > level_values:
                stack.append({})
                start = 0
            stack[-1][layer] = range(start, start + widths[layer])

        # The window with the fewest levels makes one group, and the others are cut to that depth.
        depth = min(map(len, levels.values()))
        windows: list[int | None] = []
        locations = {}
        for window in sorted(levels, key=lambda window: window is not None):
            for index, level in enumerate(levels[window]):
                if index % depth == 0:
                    windows.append(window)
                for layer, values in level.items():
                    locations[layer] = LayerLocation(
                        len(windows) - 1, index % depth, values.start, values.stop
                    )
        return cls(depth, level_values, tuple(windows), locations)

    def widened(self, widths: Mapping[int, int]) -> Self:
        """Return the layout with more layers in its first group, given their values for a token.

        They may have any widths, so a block becomes one level, with the old ones side by side.
        """
        locations = {}
        for layer, (group, level, start, stop) in self.locations.items():
            shift = level * self.level_values
            locations[layer] = LayerLocation(group, 0, shift + start, shift + stop)
        end = self.depth * self.level_values
        for layer, width in widths.items():
            locations[layer] = LayerLocation(0, 0, end, end + width)
            end += -(-width // _ALIGNMENT) * _ALIGNMENT
        return type(self)(1, end, self.windows, locations)

    def block_values(self, block_size: int) -> int:
        return self.depth * self.level_values * block_size

    def layer_cache(self, pool: Tensor, layer: int) -> Tensor:
        """Return a layer's `[blocks, values]` view of the `[levels, blocks, values]` pool."""
        _, level, start, stop = self.locations[layer]
        block_size = pool.shape[2] // self.level_values
        return pool[level, :, start * block_size : stop * block_size]


@dataclass(frozen=True)
class StateLayout:
    """How the recurrent layers' state is stored.

    A slot holds one sequence's state, and a log row holds one draft token's inputs. Both are
    float32 `[recurrent layers, values]`. In a model without such layers, both sizes are 0.
    """

    # Each recurrent layer's index within a slot, by its number in the model.
    levels: Mapping[int, int]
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
    def depth(self) -> int:
        """The number of levels in a slot."""
        return 1 + max(self.levels.values(), default=-1)

    @property
    def slot_bytes(self) -> int:
        return 4 * self.depth * self.state_values

    @property
    def row_bytes(self) -> int:
        return 4 * self.depth * self.log_values
