"""The sequences that feed one token and draw one, step after step, as rows of arrays."""

import numpy as np

from ...common.protocol.worker_info import Capacity
from ..sampling.sample import Sample
from ..sequence import Sequence
from ..step import Constraints, DecodeRows, SamplerParams


class DecodingBatch:
    """Every row is in every step. Python looks at a row's blocks only at a block's end.

    A row needs no value for its next token, only the number of the draw that gives it. So the next
    step can be built while that draw is still on the device.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.samples: list[Sample] = []
        self.sequences: list[Sequence] = []
        self._params: list[SamplerParams] = []
        self._adapters: list[bytes | None] = []
        self._tables: list[list[bytes]] = [[] for _ in capacity.windows]
        self._lists: list[list] = [self.samples, self.sequences, self._params, self._adapters]
        self._lists += self._tables
        self._numbers = np.zeros((5, capacity.sequences), np.int32)
        self._computed, self._writable, self._commit_at, self._limits, self._draws = self._numbers
        self._constrained: dict[Sequence, Sample] = {}
        self._recurrent = capacity.states > 0

    def __len__(self) -> int:
        return len(self.sequences)

    @property
    def context_tokens(self) -> int:
        return int(self._computed[: len(self)].sum(dtype=np.int64)) + len(self)

    def join(self, sample: Sample, draw: int) -> None:
        """`draw` of the last step gives the sequence its next token, if that is not its last."""
        sequence, row, limit = sample.sequence, len(self), sample.params.max_length - 1
        if sequence.computed >= limit:
            return
        seq_group, sequence.row = sequence.seq_group, row
        values = sample, sequence, sample.params, seq_group.adapter, *sequence.table.packed
        for column, value in zip(self._lists, values, strict=True):
            column.append(value)
        self._computed[row], self._limits[row], self._draws[row] = sequence.computed, limit, draw
        self.refresh(sequence)
        if sample.constrained:
            self._constrained[sequence] = sample
        seq_group.decoding = all(each.row is not None for each in seq_group.sequences)

    def leave(self, sequence: Sequence) -> None:
        """The last row takes its place. A sequence that has no row is left alone."""
        if (row := sequence.row) is None:
            return
        self.sequences[-1].row = row
        sequence.row, sequence.seq_group.decoding = None, False
        for column in self._lists:
            column[row] = column[-1]
            column.pop()
        self._numbers[:, row] = self._numbers[:, len(self)]
        self._constrained.pop(sequence, None)

    def refresh(self, sequence: Sequence) -> None:
        """Call after any change to the table of a sequence that has a row."""
        row, table = sequence.row, sequence.table
        assert row is not None
        self._writable[row], self._commit_at[row] = table.writable, table.commit_at
        for group, packed in enumerate(table.packed):
            self._tables[group][row] = packed

    def lacking_blocks(self) -> list[Sequence]:
        return self._reaching(self._writable)

    def decodes(self, drawn: np.ndarray | None) -> DecodeRows:
        """The rows' next step. `drawn` is each draw's token, or None until the last step ends."""
        count, carried = len(self), drawn is None
        draws = self._draws[:count]
        tokens = (draws if drawn is None else drawn[draws]).tobytes()
        draws[:] = np.arange(count)
        recurrent = self.sequences if self._recurrent else ()
        return DecodeRows(
            tokens=tokens,
            starts=self._computed[:count].tobytes(),
            tables=[tables[:] for tables in self._tables],
            params=self._params[:],
            adapters=self._adapters[:],
            states=[s.feed_state(s.table, s.computed, 1, unknown=carried) for s in recurrent],
            carried=carried,
            constraints=None if carried and self._constrained else self.constraints(),
        )

    def constraints(self) -> Constraints:
        """For the last `decodes`, once each sequence has the token that they feed."""
        draws = self._draws
        return {int(draws[each.row]): s.constraint(()) for each, s in self._constrained.items()}

    def advance(self) -> list[Sequence]:
        """Count one more token of each as computed. Return those whose tables need a commit."""
        self._computed[: len(self)] += 1
        for sequence in self.sequences:
            sequence.computed += 1
        return self._reaching(self._commit_at)

    def drop_finishing(self) -> None:
        """Those whose last draw is submitted need no more steps."""
        for sequence in self._reaching(self._limits):
            self.leave(sequence)

    def _reaching(self, bounds: np.ndarray) -> list[Sequence]:
        sequences, count = self.sequences, len(self.sequences)
        rows = (self._computed[:count] >= bounds[:count]).nonzero()[0]
        return list(map(sequences.__getitem__, rows.tolist()))
