"""The persistent batch of decoding sequences, kept as columns from one step to the next."""

from collections.abc import Iterable, Mapping

import numpy as np

from ...cache.recurrent import StateChunk
from ...common.protocol.worker_info import Capacity
from ..sampling.sample import Sample
from ..sequence import Sequence
from ..step import Constraints, DecodeRows, SamplerParams

Drafts = Mapping[Sequence, list[int]]


class DecodingBatch:
    """The sequences that decode in every step, with one row for each.

    A row's block table is visited only when it needs a new block or a commit, and NumPy finds those
    rows.

    A row does not need the value of its next token, only the token's index in the last step's
    result. So the next step can be built while that token is still on the device.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.samples: list[Sample] = []
        self.sequences: list[Sequence] = []
        self._params: list[SamplerParams] = []
        self._adapters: list[bytes | None] = []
        self._tables: list[list[bytes]] = [[] for _ in capacity.windows]  # for each cache group
        self._list_columns: list[list] = [self.samples, self.sequences, self._params]
        self._list_columns += [self._adapters, *self._tables]

        self._int_columns = np.zeros((5, capacity.sequences), np.int32)
        self._computed = self._int_columns[0]  # a copy of `Sequence.computed`
        self._writable = self._int_columns[1]  # a copy of `BlockTable.writable`
        self._commit_at = self._int_columns[2]  # a copy of `BlockTable.commit_at`
        # A row leaves when `computed` reaches its limit, as its last token is then being sampled.
        self._limits = self._int_columns[3]
        self._result_indices = self._int_columns[4]  # of its next token, in the last step's result

        self._constrained: dict[Sequence, Sample] = {}
        self._rotary_shifts: dict[Sequence, int] = {}  # only those that are not 0
        self._is_recurrent = capacity.states > 0

    def __len__(self) -> int:
        return len(self.sequences)

    @property
    def context_tokens(self) -> int:
        """The sum of the rows' lengths."""
        return int(self._computed[: len(self)].sum(dtype=np.int64)) + len(self)

    def join(self, sample: Sample, result_index: int) -> None:
        """Add a row for a sample, unless the token at `result_index` will be its last."""
        sequence, seq_group = sample.sequence, sample.sequence.seq_group
        limit = sample.params.max_length - 1
        if sequence.computed >= limit:
            return
        row = sequence.row = len(self)
        values = sample, sequence, sample.params, seq_group.adapter, *sequence.table.packed
        for column, value in zip(self._list_columns, values, strict=True):
            column.append(value)
        self._limits[row] = limit
        self._result_indices[row] = result_index
        self.refresh(sequence)
        if sample.constrained:
            self._constrained[sequence] = sample
        if seq_group.request.media and (shift := seq_group.rotary_shift(sequence.computed)):
            self._rotary_shifts[sequence] = shift
        seq_group.decoding = all(each.row is not None for each in seq_group.sequences)

    def leave(self, sequence: Sequence) -> None:
        """Remove the sequence's row, if it has one. The last row moves into the gap."""
        row = sequence.row
        if row is None:
            return
        self.sequences[-1].row = row
        sequence.row = None
        sequence.seq_group.decoding = False
        for column in self._list_columns:
            column[row] = column[-1]
            column.pop()
        self._int_columns[:, row] = self._int_columns[:, len(self)]
        self._constrained.pop(sequence, None)
        self._rotary_shifts.pop(sequence, None)

    def refresh(self, sequence: Sequence) -> None:
        """Update the sequence's row, if it has one, after a change to its table or `computed`."""
        row, table = sequence.row, sequence.table
        if row is None:
            return
        self._computed[row] = sequence.computed
        self._writable[row] = table.writable
        self._commit_at[row] = table.commit_at
        for group, packed in enumerate(table.packed):
            self._tables[group][row] = packed

    def lacking_blocks(self) -> list[Sequence]:
        """Return the sequences that have no KV slot reserved for their next token."""
        return self._reaching(self._writable)

    def build_rows(
        self, last_tokens: np.ndarray | None, drafts: Drafts, head_drafted: Iterable[Sequence] = ()
    ) -> DecodeRows:
        """Return the rows' part of the next step.

        `last_tokens` is the last step's tokens by result index, or None while that step still runs.
        The drafts of `head_drafted` are placeholders.
        """
        num_rows = len(self)
        carried = last_tokens is None
        indices = self._result_indices[:num_rows]
        tokens = indices.copy() if last_tokens is None else last_tokens[indices]
        indices[:] = np.arange(num_rows)
        query_lens = b""
        if any(drafts.values()):
            tokens, query_lens = _with_drafts(tokens, drafts)
        head_rows = np.array([each.row for each in head_drafted], np.int32).tobytes()
        is_known = not self._constrained or not (carried or head_rows)
        return DecodeRows(
            tokens=tokens.tobytes(),
            starts=self._computed[:num_rows].tobytes(),
            tables=[tables[:] for tables in self._tables],
            params=self._params[:],
            adapters=self._adapters[:],
            states=self._state_chunks(drafts, carried) if self._is_recurrent else [],
            carried=carried,
            constraints=self.constraints(drafts, {}) if is_known else None,
            query_lens=query_lens,
            rotary_shifts=self._packed_rotary_shifts() if self._rotary_shifts else b"",
            head_rows=head_rows,
        )

    def constraints(self, drafts: Drafts, unseen: Drafts) -> Constraints:
        """Return the constraints for the last `build_rows`, once its input tokens are committed.

        `unseen` has the drafts that a head made in place of some of `drafts`.
        """
        indices = self._result_indices  # rows may have moved since
        return {
            int(indices[sequence.row]): sample.constraint_for_unseen(unseen[sequence])
            if sequence in unseen
            else sample.constraint(drafts.get(sequence, ()))
            for sequence, sample in self._constrained.items()
        }

    def advance(self) -> list[Sequence]:
        """Count one more token of each row as computed. Return those whose tables need a commit."""
        self._computed[: len(self)] += 1
        for sequence in self.sequences:
            sequence.computed += 1
        return self._reaching(self._commit_at)

    def drop_finishing(self) -> None:
        """Remove the rows whose last token is being sampled, since they need no more steps."""
        for sequence in self._reaching(self._limits):
            self.leave(sequence)

    def _packed_rotary_shifts(self) -> bytes:
        shifts = [self._rotary_shifts.get(sequence, 0) for sequence in self.sequences]
        return np.array(shifts, np.int32).tobytes()

    def _state_chunks(self, drafts: Drafts, carried: bool) -> list[StateChunk]:
        pending_tokens = 1 if carried else 0
        return [
            each.feed_state(
                each.table, each.computed, 1 + len(drafts.get(each, ())), pending_tokens
            )
            for each in self.sequences
        ]

    def _reaching(self, bounds: np.ndarray) -> list[Sequence]:
        """Return the sequences whose `computed` has reached their entry in a column."""
        num_rows = len(self.sequences)
        rows = (self._computed[:num_rows] >= bounds[:num_rows]).nonzero()[0]
        return [self.sequences[row] for row in rows.tolist()]


def _with_drafts(tokens: np.ndarray, drafts: Drafts) -> tuple[np.ndarray, bytes]:
    """Insert each row's drafts after its token. Return that, and `DecodeRows.query_lens`."""
    drafts_by_row = {each.row: drafts[each] for each in drafts if each.row is not None}
    query_lens = np.ones(len(tokens), np.int32)
    merged = tokens.tolist()
    for row in sorted(drafts_by_row, reverse=True):
        merged[row + 1 : row + 1] = drafts_by_row[row]
        query_lens[row] += len(drafts_by_row[row])
    return np.array(merged, np.int32), query_lens.tobytes()
