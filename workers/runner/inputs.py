"""Spans to the tensors of a forward pass."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from ...kernels.interface import Pages
from ..engine.step import Span
from ..models.layers.base import Batch
from ..protocol.card import Capacity
from .staging import Staging
from .walk import fill_walk, walk_counts, walk_of


class Shape(NamedTuple):
    """The sizes of a forward pass, padding included."""

    tokens: int
    spans: int
    adapters: bool = False


class Inputs:
    """Every tensor keeps its address, so a recorded pass sees each step's contents."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._capacity = capacity
        tokens, spans = capacity.step_tokens, capacity.sequences
        counts = dict.fromkeys(("tokens", "positions", "adapters", "rows"), tokens)
        counts |= {"starts": spans + 1, "lengths": spans}
        for group in range(len(capacity.windows)):
            counts |= {f"slots{group}": tokens, f"table_starts{group}": spans}
        if capacity.states:
            counts |= walk_counts(capacity)
        table_blocks = -(-capacity.context_tokens // capacity.block_size)
        counts["copies"] = 2 * spans * len(capacity.windows)
        counts["tables"] = spans * table_blocks * len(capacity.windows)
        self.staging = Staging({name: (torch.int32, n) for name, n in counts.items()}, device)

    def fill(self, spans: Sequence[Span], shape: Shape, adapters: list[int] | None) -> np.ndarray:
        """Return where each span starts. Padding is token 0 at position 0, stored nowhere."""
        size, write = self._capacity.block_size, self.staging.write
        tokens = [span.tokens for span in spans]
        counts = np.fromiter(map(len, tokens), np.int32, len(spans))
        starts = np.zeros(shape.spans + 1, np.int32)
        starts[1 : len(spans) + 1] = counts
        starts.cumsum(out=starts)
        owners = np.arange(len(spans)).repeat(counts)
        shifts = np.array([span.start for span in spans], np.int32) - starts[: len(spans)]
        positions = np.arange(len(owners)) + shifts[owners]

        fed = np.fromiter(chain.from_iterable(tokens), np.int32, len(owners))
        write("tokens", _padded(fed, shape.tokens, 0))
        write("positions", _padded(positions, shape.tokens, 0))
        write("starts", starts)
        write("lengths", _padded(shifts + starts[1 : len(spans) + 1], shape.spans, 0))
        if adapters is not None:
            write("adapters", _padded(np.array(adapters, np.int32)[owners], shape.tokens, -1))
        if self._capacity.states:
            fill_walk(self.staging, spans, starts, shape.tokens)

        groups = range(len(self._capacity.windows))
        packed = [span.tables[group] for group in groups for span in spans]
        blocks = np.frombuffer(b"".join(packed), np.int32)
        sizes = np.fromiter(map(len, packed), np.int32, len(packed)) // 4
        table_starts = (sizes.cumsum() - sizes).reshape(len(groups), len(spans))
        entries, offsets = np.divmod(positions, size)
        write("tables", blocks)
        for group in groups:
            slots = blocks[table_starts[group][owners] + entries] * size + offsets
            write(f"slots{group}", _padded(slots, shape.tokens, -1))
            write(f"table_starts{group}", _padded(table_starts[group], shape.spans, 0))
        return starts

    def batch(self, shape: Shape) -> Batch:
        tensors = self.staging.device
        pages = tuple(
            Pages(
                starts=tensors["starts"][: shape.spans + 1],
                lengths=tensors["lengths"][: shape.spans],
                table_starts=tensors[f"table_starts{group}"][: shape.spans],
                tables=tensors["tables"],
                slots=tensors[f"slots{group}"][: shape.tokens],
                block_size=self._capacity.block_size,
                window=window,
            )
            for group, window in enumerate(self._capacity.windows)
        )
        tokens, positions, adapters = (
            tensors[name][: shape.tokens] for name in ("tokens", "positions", "adapters")
        )
        walk = walk_of(tensors, shape.tokens, shape.spans) if self._capacity.states else None
        return Batch(tokens, positions, pages, adapters if shape.adapters else None, walk)


def _padded(values: np.ndarray, size: int, filler: int) -> np.ndarray:
    if len(values) == size:
        return values
    padded = np.full(size, filler, np.int32)
    padded[: len(values)] = values
    return padded
