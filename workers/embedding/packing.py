"""Sequence packing: many short inputs in one row, for any encoder that takes a mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")


class Streams:
    """First-fit placement in `count` streams of `max_length` tokens."""

    def __init__(self, max_length: int, count: int) -> None:
        self._max_length = max_length
        self._used = [0] * count
        # Streams only fill up, so the search for a length resumes where it last ended.
        self._resume: dict[int, int] = {}

    def place(self, length: int) -> tuple[int, int] | None:
        """The stream and offset given to `length` tokens, or None if no stream has room."""
        for stream in range(self._resume.get(length, 0), len(self._used)):
            offset = self._used[stream]
            if offset + length <= self._max_length:
                self._used[stream] += length
                self._resume[length] = stream
                return stream, offset
        return None

    def reserve(self, length: int) -> bool:
        """Give an input that exceeds a stream as many empty ones as it covers, or all of them."""
        needed = min(-(-length // self._max_length), len(self._used))
        if self._used.count(0) < needed:
            return False
        for _ in range(needed):
            self.place(self._max_length)
        return True


class Segment(NamedTuple):
    """Where one input lies."""

    request: int  # the input's index
    stream: int
    offset: int
    length: int

    @property
    def where(self) -> tuple[int, slice]:
        """The index of its tokens in a `[streams, tokens, ...]` array."""
        return self.stream, slice(self.offset, self.offset + self.length)


@dataclass(frozen=True, eq=False)
class Packed:
    """Arrays are `[streams, longest stream]`. All but `input_ids` are 0 outside the segments."""

    input_ids: NDArray[np.int64]
    position_ids: NDArray[np.int64]  # from 0 in each segment
    token_type_ids: NDArray[np.int64]
    segment_ids: NDArray[np.int64]  # from 1 in each stream
    segments: tuple[Segment, ...]  # in request order

    @property
    def attention_mask(self) -> NDArray[np.int64]:
        """1 inside a segment. It does not keep segments apart: `pair_mask` does."""
        return (self.segment_ids > 0).astype(np.int64)

    def pair_mask(self, streams: slice = slice(None)) -> NDArray[np.bool_]:
        """`[streams, queries, keys]`, true where the query may attend to the key.

        A padding or separator token attends to itself alone, as an empty row would give NaN.
        """
        ids = self.segment_ids[streams]
        queries = ids[:, :, None]
        keys = ids[:, None, :]
        return (queries == keys) & (keys > 0) | np.eye(ids.shape[1], dtype=np.bool_)

    def unpack(self, outputs: Array) -> list[Array]:
        """Split `[streams, tokens, ...]` into a `[length, ...]` view for each input, in order."""
        if not hasattr(outputs, "shape"):
            kind = type(outputs).__name__
            raise TypeError(f"outputs is a {kind}, but must be a NumPy array or a torch tensor")
        if tuple(outputs.shape[:2]) != self.input_ids.shape:
            raise ValueError(
                f"outputs has shape {tuple(outputs.shape)}, but must begin with "
                f"{self.input_ids.shape}, the shape of input_ids"
            )
        return [outputs[segment.where] for segment in self.segments]


def pack(
    inputs: Sequence[ArrayLike],
    max_length: int,
    *,
    pad_token_id: int = 0,
    separator_token_id: int | None = None,
    token_type_ids: Sequence[ArrayLike] | None = None,
) -> Packed:
    """Put each input's token ids in the first stream that has room for them.

    A separator goes between neighbours and counts towards `max_length`. Nothing is cut.
    """
    _check_setting("max_length", max_length, least=1)
    _check_setting("pad_token_id", pad_token_id, least=0)
    if separator_token_id is not None:
        _check_setting("separator_token_id", separator_token_id, least=0)
    rows = _rows("inputs", inputs)
    types = None if token_type_ids is None else _types(token_type_ids, rows)
    segments = _segments(rows, max_length, gap=int(separator_token_id is not None))

    count = max(segment.stream for segment in segments) + 1
    shape = count, max(segment.offset + segment.length for segment in segments)
    ids = np.full(shape, pad_token_id, np.int64)
    positions, type_ids, segment_ids = np.zeros((3, *shape), np.int64)
    members = [0] * count
    for segment in segments:
        members[segment.stream] += 1
        ids[segment.where] = rows[segment.request]
        positions[segment.where] = np.arange(segment.length)
        segment_ids[segment.where] = members[segment.stream]
        if types is not None:
            type_ids[segment.where] = types[segment.request]
        if separator_token_id is not None and segment.offset:
            ids[segment.stream, segment.offset - 1] = separator_token_id
    return Packed(ids, positions, type_ids, segment_ids, segments)


def _segments(rows: list[np.ndarray], max_length: int, gap: int) -> tuple[Segment, ...]:
    # Every input books a gap after it. The last one in a stream needs none, so allow for that.
    streams = Streams(max_length + gap, len(rows))
    segments = []
    for request, row in enumerate(rows):
        place = streams.place(len(row) + gap)
        if place is None:
            raise ValueError(
                f"inputs[{request}] has {len(row)} tokens, but max_length is {max_length}"
            )
        segments.append(Segment(request, *place, len(row)))
    return tuple(segments)


def _check_setting(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, but must be an integer of at least {least}")


def _rows(name: str, sequences: Sequence[ArrayLike]) -> list[np.ndarray]:
    rows = [np.asarray(sequence) for sequence in sequences]
    if not rows:
        raise ValueError(f"{name} is empty, but must hold at least one sequence")
    for index, row in enumerate(rows):
        if row.size == 0:
            raise ValueError(f"{name}[{index}] is empty, but must hold at least one token")
        if row.ndim != 1 or row.dtype.kind not in "iu":
            raise ValueError(
                f"{name}[{index}] has shape {row.shape} and type {row.dtype}, but must be a flat "
                "sequence of integers"
            )
    return rows


def _types(token_type_ids: Sequence[ArrayLike], rows: list[np.ndarray]) -> list[np.ndarray]:
    types = _rows("token_type_ids", token_type_ids)
    if len(types) != len(rows):
        raise ValueError(f"token_type_ids has {len(types)} sequences, but inputs has {len(rows)}")
    for index, (kinds, row) in enumerate(zip(types, rows, strict=True)):
        if len(kinds) != len(row):
            raise ValueError(
                f"token_type_ids[{index}] has {len(kinds)} entries, but inputs[{index}] has "
                f"{len(row)} tokens"
            )
    return types
