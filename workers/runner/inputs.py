"""Spans to the tensors of a forward pass."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from ...kernels.interface import PagedKV
from ..common.protocol.worker_info import Capacity
from ..engine.step import NO_DECODES, DecodeRows, QueryChunk
from ..models.layers.base import ForwardBatch
from .recurrent import (
    fill_recurrent_metadata,
    recurrent_counts,
    recurrent_metadata_of,
    state_chunks,
)
from .staging import Staging

_ONE = array("i", [1]).tobytes()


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
            counts |= recurrent_counts(capacity)
        table_blocks = -(-capacity.context_tokens // capacity.block_size)
        counts["copies"] = 2 * spans * len(capacity.windows)
        counts["tables"] = spans * table_blocks * len(capacity.windows)
        self.staging = Staging({name: (torch.int32, n) for name, n in counts.items()}, device)

    def fill(
        self,
        spans: Sequence[QueryChunk],
        shape: Shape,
        adapters: list[int] | None,
        decodes: DecodeRows = NO_DECODES,
    ) -> np.ndarray:
        """Return where each decode and span starts. Padding is token 0 at 0, stored nowhere."""
        size, write = self._capacity.block_size, self.staging.write
        rows = len(decodes) + len(spans)
        fed, positions, owners, starts, lengths = _lay_out(decodes, spans, shape.spans)
        write("tokens", _padded(fed, shape.tokens, 0))
        write("positions", _padded(positions, shape.tokens, 0))
        write("starts", starts)
        write("lengths", _padded(lengths, shape.spans, 0))
        if adapters is not None:
            write("adapters", _padded(np.array(adapters, np.int32)[owners], shape.tokens, -1))
        if self._capacity.states:
            fill_recurrent_metadata(
                self.staging, state_chunks(decodes, spans), starts, shape.tokens
            )

        groups = range(len(self._capacity.windows))
        packed: list[bytes] = []
        for group in groups:
            packed += decodes.tables[group] if decodes else ()
            packed += [span.tables[group] for span in spans]
        blocks = np.frombuffer(b"".join(packed), np.int32)
        sizes = np.fromiter(map(len, packed), np.int32, len(packed)) // 4
        table_starts = (sizes.cumsum() - sizes).reshape(len(groups), rows)
        entries, offsets = np.divmod(positions, size)
        write("tables", blocks)
        for group in groups:
            slots = blocks[table_starts[group][owners] + entries] * size + offsets
            write(f"slots{group}", _padded(slots, shape.tokens, -1))
            write(f"table_starts{group}", _padded(table_starts[group], shape.spans, 0))
        return starts

    def batch(self, shape: Shape) -> ForwardBatch:
        tensors = self.staging.device
        pages = tuple(
            PagedKV(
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
        recurrent_metadata = (
            recurrent_metadata_of(tensors, shape.tokens, shape.spans)
            if self._capacity.states
            else None
        )
        return ForwardBatch(
            tokens, positions, pages, adapters if shape.adapters else None, recurrent_metadata
        )


class _Layout(NamedTuple):
    tokens: np.ndarray
    positions: np.ndarray
    owners: np.ndarray | slice  # picks each token's span
    starts: np.ndarray  # of each span, padding included, and then the number of tokens
    lengths: np.ndarray  # of each span's sequence, with the span


def _lay_out(decodes: DecodeRows, spans: Sequence[QueryChunk], padded_spans: int) -> _Layout:
    rows = len(decodes) + len(spans)
    if not spans:
        fed = np.frombuffer(decodes.tokens, np.int32)
        positions = np.frombuffer(decodes.starts, np.int32)
        starts = _padded(np.arange(rows + 1), padded_spans + 1, rows)
        return _Layout(fed, positions, slice(None), starts, positions + 1)
    tokens = [span.tokens for span in spans]
    counts = _joined(_ONE * len(decodes), map(len, tokens))
    starts = np.zeros(padded_spans + 1, np.int32)
    starts[1 : rows + 1] = counts
    starts.cumsum(out=starts)
    owners = np.arange(rows).repeat(counts)
    shifts = _joined(decodes.starts, [span.start for span in spans]) - starts[:rows]
    fed = _joined(decodes.tokens, chain.from_iterable(tokens))
    positions = np.arange(len(owners)) + shifts[owners]
    return _Layout(fed, positions, owners, starts, shifts + starts[1 : rows + 1])


def _joined(packed: bytes, values: Iterable[int]) -> np.ndarray:
    return np.frombuffer(packed + array("i", values).tobytes(), np.int32)


def _padded(values: np.ndarray, size: int, filler: int) -> np.ndarray:
    if len(values) == size:
        return values
    padded = np.full(size, filler, np.int32)
    padded[: len(values)] = values
    return padded
