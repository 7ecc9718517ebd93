"""Admission policies: the order in which the scheduler tries the waiting requests.

A policy gets the waiting requests, oldest first, and the running ones. It changes neither, and
returns each waiting request once. The scheduler reads only as far as the step has room.
"""

from collections.abc import Callable, Iterable, Sequence

from .sequence import SequenceGroup

AdmissionPolicy = Callable[
    [Sequence[SequenceGroup], Sequence[SequenceGroup]], Iterable[SequenceGroup]
]


def first_come_first_served(
    waiting: Sequence[SequenceGroup], running: Sequence[SequenceGroup]
) -> Iterable[SequenceGroup]:
    return waiting
