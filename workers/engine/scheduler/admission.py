"""Admission policies: the order in which one tenant's prompts are computed.

A policy gets those that are waiting or partly computed, oldest first, and the size of a step. It
changes none, and returns each once. The scheduler reads only as far as the step has room.
"""

from collections.abc import Callable, Iterable, Sequence

from ...common.protocol.worker_info import Capacity
from ..sequence import SequenceGroup

AdmissionPolicy = Callable[[Sequence[SequenceGroup], int], Iterable[SequenceGroup]]


def first_come_first_served(
    prefills: Sequence[SequenceGroup], step_tokens: int
) -> Iterable[SequenceGroup]:
    return prefills


def shortest_first(prefills: Sequence[SequenceGroup], step_tokens: int) -> Iterable[SequenceGroup]:
    """By priority, and then by uncached tokens, unless a step's worth has passed the oldest.

    Lengths count in powers of four, so that prompts of about one length keep their order.
    """

    def rank(seq_group: SequenceGroup) -> tuple[int, bool, int]:
        length = (16 * seq_group.unfed_tokens() // step_tokens).bit_length() // 2
        return seq_group.request.priority, seq_group.passed_tokens < step_tokens, length

    return sorted(prefills, key=rank)


class SequenceBudget:
    """How many more sequences a batch can take. Their recurrent states then never run short."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._sequences, self._states = capacity.sequences, capacity.states

    def fits(self, sequences: int) -> bool:
        states = self._capacity.states_needed(sequences)
        return sequences <= self._sequences and states <= self._states

    def take(self, sequences: int) -> None:
        self._sequences -= sequences
        self._states -= self._capacity.states_needed(sequences)

    def give_back(self, sequences: int) -> None:
        self._sequences += sequences
        self._states += self._capacity.states_needed(sequences)
