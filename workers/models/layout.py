"""How a model's layers share one pool of blocks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class CacheLayout:
    """Layers with equal windows form groups of equal depth, so any block serves any group."""

    depth: int  # layers that a block holds
    windows: tuple[int | None, ...]  # of each group, full attention first
    places: tuple[tuple[int, int], ...]  # each layer's group, and its level within a block

    @classmethod
    def of(cls, layer_windows: Sequence[int | None]) -> Self:
        counts = Counter(layer_windows)
        depth = min(counts.values())
        windows: list[int | None] = []
        places = {}
        for window in sorted(counts, key=lambda window: window is not None):
            layers = [layer for layer, own in enumerate(layer_windows) if own == window]
            for rank, layer in enumerate(layers):
                if rank % depth == 0:
                    windows.append(window)
                places[layer] = (len(windows) - 1, rank % depth)
        return cls(depth, tuple(windows), tuple(places[layer] for layer in sorted(places)))
