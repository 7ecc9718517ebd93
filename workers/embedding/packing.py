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
    """First-fit packing into `count` streams. A stream is one row of `max_length` tokens."""

    def __init__(self, max_length: int, count: int) -> None:
        self._max_length = max_length
        self._used = [0] * count
        # By length, the first stream that may still fit it. Streams only fill up, so the search for
        # a length resumes where it last ended.
        self._resume: dict[int, int] = {}

    def place(self, length: int) -> tuple[int, int] | None:
        """Take `length` tokens of the first stream that fits them.

        Returns that stream and the offset in it, or None if they fit nowhere.
        """
        for stream in range(self._resume.get(length, 0), len(self._used)):
            offset = self._used[stream]
            if offset + length <= self._max_length:
                self._used[stream] += length
                self._resume[length] = stream
                return stream, offset
        return None

    def reserve(self, length: int) -> bool:
        """Take empty streams for an input that is longer than one, and return whether that worked.

        The input needs as many streams as it covers, or all of them if it covers more.
        """
        needed = min(-(-length // self._max_length), len(self._used))
        if self._used.count(0) < needed:
            return False
        for _ in range(needed):
            self.place(self._max_length)
        return True


class Segment(NamedTuple):
    """The location of one input in the packed arrays."""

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
    """The result of `pack`.

    Each array is `[streams, longest stream]`. All but `input_ids` are 0 outside the segments.
    """

    input_ids: NDArray[np.int64]
    position_ids: NDArray[np.int64]  # from 0 in each segment
    token_type_ids: NDArray[np.int64]
    segment_ids: NDArray[np.int64]  # from 1 in each stream
    segments: tuple[Segment, ...]  # in request order

    @property
    def attention_mask(self) -> NDArray[np.int64]:
        """A mask that is 1 inside segments.

        It does not keep them apart: use `pair_mask` for that.
        """
        return (self.segment_ids > 0).astype(np.int64)

    def pair_mask(self, streams: slice = slice(None)) -> NDArray[np.bool_]:
        """Return a `[streams, queries, keys]` mask, true where the query may attend to the key.

        A padding or separator token attends only to itself, since an empty row would give NaN.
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
    _check_setting("max_length", max_length, minimum=1)
    _check_setting("pad_token_id", pad_token_id, minimum=0)
    if separator_token_id is not None:
        _check_setting("separator_token_id", separator_token_id, minimum=0)
    rows = _checked_rows("inputs", inputs)
    types = None if token_type_ids is None else _checked_token_types(token_type_ids, rows)
    segments = _lay_out(rows, max_length, gap=int(separator_token_id is not None))

    stream_count = max(segment.stream for segment in segments) + 1
    shape = stream_count, max(segment.offset + segment.length for segment in segments)
    ids = np.full(shape, pad_token_id, np.int64)
    positions, type_ids, segment_ids = np.zeros((3, *shape), np.int64)
    segment_counts = [0] * stream_count
    for segment in segments:
        segment_counts[segment.stream] += 1
        ids[segment.where] = rows[segment.request]
        positions[segment.where] = np.arange(segment.length)
        segment_ids[segment.where] = segment_counts[segment.stream]
        if types is not None:
            type_ids[segment.where] = types[segment.request]
        if separator_token_id is not None and segment.offset:
            ids[segment.stream, segment.offset - 1] = separator_token_id
    return Packed(ids, positions, type_ids, segment_ids, segments)


def _lay_out(rows: list[np.ndarray], max_length: int, gap: int) -> tuple[Segment, ...]:
    """Give each row a segment, with `gap` tokens between neighbours."""
    # Every input takes a gap after it. The last in a stream needs none, so streams grow by one gap.
    streams = Streams(max_length + gap, len(rows))
    segments = []
    for request, row in enumerate(rows):
        location = streams.place(len(row) + gap)
        if location is None:
            raise ValueError(
                f"inputs[{request}] has {len(row)} tokens, but max_length is {max_length}"
            )
        segments.append(Segment(request, *location, len(row)))
    return tuple(segments)


def _check_setting(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}, but must be an integer of at least {minimum}")


def _checked_rows(name: str, sequences: Sequence[ArrayLike]) -> list[np.ndarray]:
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


def _checked_token_types(
    token_type_ids: Sequence[ArrayLike], rows: list[np.ndarray]
) -> list[np.ndarray]:
    types = _checked_rows("token_type_ids", token_type_ids)
    if len(types) != len(rows):
        raise ValueError(f"token_type_ids has {len(types)} sequences, but inputs has {len(rows)}")
    for index, (kinds, row) in enumerate(zip(types, rows, strict=True)):
        if len(kinds) != len(row):
            raise ValueError(
                f"token_type_ids[{index}] has {len(kinds)} entries, but inputs[{index}] has "
                f"{len(row)} tokens"
            )
    return types
