"""Admission policies: the order in which the scheduler tries the waiting requests.

A policy gets the waiting requests, oldest first, and the running ones. It changes neither, and
returns each waiting request once. The scheduler reads only as far as the step has room.
"""

from collections.abc import Callable, Iterable, Sequence

from ..protocol.card import Capacity
from .sequence import SequenceGroup

AdmissionPolicy = Callable[
    [Sequence[SequenceGroup], Sequence[SequenceGroup]], Iterable[SequenceGroup]
]


def first_come_first_served(
    waiting: Sequence[SequenceGroup], running: Sequence[SequenceGroup]
) -> Iterable[SequenceGroup]:
    return waiting


class Room:
    """How many more sequences a batch can take. Their recurrent states then never run short."""

    def __init__(self, capacity: Capacity, running: Iterable[SequenceGroup]) -> None:
        self._capacity = capacity
        counts = [seq_group.request.num_sequences for seq_group in running]
        self._sequences = capacity.sequences - sum(counts)
        self._states = capacity.states and capacity.states - sum(
            map(capacity.states_needed, counts)
        )

    def fits(self, sequences: int) -> bool:
        states = self._capacity.states_needed(sequences)
        return sequences <= self._sequences and states <= self._states

    def take(self, sequences: int) -> None:
        self._sequences -= sequences
        self._states -= self._capacity.states_needed(sequences)
