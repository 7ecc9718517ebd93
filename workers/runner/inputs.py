"""Fills the input tensors of a forward pass, from a step's decoding rows and chunks."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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

_ONE = array("i", [1]).tobytes()  # the query length of a row without drafts


class Shape(NamedTuple):
    """The sizes of a forward pass, padding included."""

    tokens: int
    sequences: int
    adapters: bool = False  # whether any token uses a LoRA adapter


class Inputs:
    """The input buffers. Each keeps its address, so a recorded pass sees every step's contents."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._capacity = capacity
        self._bounds = np.zeros(1, np.int32), np.zeros(0, np.int32)  # the last starts and lengths
        self.lookaheads: dict[int | None, Tensor] = {}  # `PagedKV.lookahead`, by the group's window
        tokens, sequences = capacity.step_tokens, capacity.sequences
        counts = dict.fromkeys(("tokens", "positions", "adapters", "rows"), tokens)
        counts |= {"starts": sequences + 1, "lengths": sequences}
        for group in range(len(capacity.windows)):
            counts |= {f"slots{group}": tokens, f"table_starts{group}": sequences}
        if capacity.states:
            counts |= recurrent_counts(capacity)
        table_blocks = -(-capacity.context_tokens // capacity.block_size)
        counts["copies"] = 2 * sequences * len(capacity.windows)
        counts["tables"] = sequences * table_blocks * len(capacity.windows)
        self.staging = Staging({name: (torch.int32, n) for name, n in counts.items()}, device)

    def fill(
        self,
        chunks: Sequence[QueryChunk],
        shape: Shape,
        adapters: list[int] | None,
        decodes: DecodeRows = NO_DECODES,
    ) -> np.ndarray:
        """Write a step's inputs, and return where each decoding row and each chunk starts.

        A padding token has id 0 and position 0, and its KV is stored nowhere.
        """
        block_size, write = self._capacity.block_size, self.staging.write
        rows = len(decodes) + len(chunks)
        tokens, positions, owners, starts, lengths = _lay_out(decodes, chunks, shape.sequences)
        self._bounds = starts, lengths
        write("tokens", _padded(tokens, shape.tokens, 0))
        write("positions", _padded(positions, shape.tokens, 0))
        write("starts", starts)
        write("lengths", _padded(lengths, shape.sequences, 0))
        if adapters is not None:
            write("adapters", _padded(np.array(adapters, np.int32)[owners], shape.tokens, -1))
        if self._capacity.states:
            fill_recurrent_metadata(
                self.staging, state_chunks(decodes, chunks), starts, shape.tokens
            )

        groups = range(len(self._capacity.windows))
        packed: list[bytes] = []
        for group in groups:
            if decodes:
                packed += decodes.tables[group]
            packed += [chunk.tables[group] for chunk in chunks]
        blocks = np.frombuffer(b"".join(packed), np.int32)
        sizes = np.fromiter(map(len, packed), np.int32, len(packed)) // 4
        table_starts = (sizes.cumsum() - sizes).reshape(len(groups), rows)
        entries, offsets = np.divmod(positions, block_size)
        write("tables", blocks)
        for group in groups:
            slots = blocks[table_starts[group][owners] + entries] * block_size + offsets
            write(f"slots{group}", _padded(slots, shape.tokens, -1))
            write(f"table_starts{group}", _padded(table_starts[group], shape.sequences, 0))
        return starts

    def batch(self, shape: Shape, used_once: bool = False) -> ForwardBatch:
        """Return views of the buffers for a forward pass of that shape.

        A batch that is `used_once`, for the step just filled, also has its sizes on the host.
        """
        host_sizes = None
        if used_once:
            starts, lengths = self._bounds
            host_sizes = list(zip(np.diff(starts).tolist(), lengths.tolist(), strict=False))
        tensors = self.staging.device
        lookaheads = {window: each[: shape.tokens] for window, each in self.lookaheads.items()}
        pages = tuple(
            PagedKV(
                starts=tensors["starts"][: shape.sequences + 1],
                lengths=tensors["lengths"][: shape.sequences],
                table_starts=tensors[f"table_starts{group}"][: shape.sequences],
                tables=tensors["tables"],
                slots=tensors[f"slots{group}"][: shape.tokens],
                block_size=self._capacity.block_size,
                window=window,
                lookahead=lookaheads.get(window),
                host_sizes=host_sizes,
            )
            for group, window in enumerate(self._capacity.windows)
        )
        tokens = tensors["tokens"][: shape.tokens]
        positions = tensors["positions"][: shape.tokens]
        adapters = tensors["adapters"][: shape.tokens] if shape.adapters else None
        recurrent = None
        if self._capacity.states:
            host = None
            if used_once:
                arrays = {name: torch.from_numpy(each) for name, each in self.staging.host.items()}
                host = recurrent_metadata_of(arrays, shape.tokens, shape.sequences)
            recurrent = recurrent_metadata_of(tensors, shape.tokens, shape.sequences, host)
        return ForwardBatch(tokens, positions, pages, adapters, recurrent)


class _Layout(NamedTuple):
    """A step's tokens in one flat batch."""

    tokens: np.ndarray
    positions: np.ndarray
    owners: np.ndarray | slice  # indexes a per-sequence array to give each token's entry
    starts: np.ndarray  # of each sequence's tokens, padding included, and then their number
    lengths: np.ndarray  # of each sequence after this step


def _lay_out(decodes: DecodeRows, chunks: Sequence[QueryChunk], padded_rows: int) -> _Layout:
    rows = len(decodes) + len(chunks)
    if not chunks and not decodes.query_lens:  # every row has one token
        tokens = np.frombuffer(decodes.tokens, np.int32)
        positions = np.frombuffer(decodes.starts, np.int32)
        starts = _padded(np.arange(rows + 1), padded_rows + 1, rows)
        return _Layout(tokens, positions, slice(None), starts, positions + 1)
    chunk_tokens = [chunk.tokens for chunk in chunks]
    query_lens = _joined(decodes.query_lens or _ONE * len(decodes), map(len, chunk_tokens))
    starts = np.zeros(padded_rows + 1, np.int32)
    starts[1 : rows + 1] = query_lens
    starts.cumsum(out=starts)
    owners = np.arange(rows).repeat(query_lens)
    # A token's position is its index in the batch plus its sequence's shift.
    shifts = _joined(decodes.starts, [chunk.start for chunk in chunks]) - starts[:rows]
    tokens = _joined(decodes.tokens, chain.from_iterable(chunk_tokens))
    positions = np.arange(len(owners)) + shifts[owners]
    return _Layout(tokens, positions, owners, starts, shifts + starts[1 : rows + 1])


def _joined(packed: bytes, values: Iterable[int]) -> np.ndarray:
    return np.frombuffer(packed + array("i", values).tobytes(), np.int32)


def _padded(values: np.ndarray, size: int, filler: int) -> np.ndarray:
    if len(values) == size:
        return values
    padded = np.full(size, filler, np.int32)
    padded[: len(values)] = values
    return padded
