"""Detects that an answer ends in one run of tokens, repeated several times."""

from collections import deque
from copy import copy
from typing import Self

from ...common.protocol.requests import Repetition


class RepetitionDetector:
    """Each token costs one comparison for each size of pattern, however long the answer is."""

    def __init__(self, repetition: Repetition) -> None:
        self._sizes = range(repetition.min_size, repetition.max_size + 1)
        self._repeats = repetition.count - 1
        self._recent: deque[int] = deque([-1] * repetition.max_size, repetition.max_size)
        # For each size, how many of the last tokens equal the token that far before them.
        self._matches = [0] * len(self._sizes)

    def fork(self) -> Self:
        twin = copy(self)
        twin._recent = self._recent.copy()
        return twin

    def add(self, token: int) -> bool:
        """Take a token, and return whether the answer now ends in a repeated pattern."""
        recent, sizes = self._recent, self._sizes
        self._matches = [
            matches + 1 if recent[-size] == token else 0
            for size, matches in zip(sizes, self._matches, strict=True)
        ]
        recent.append(token)
        pairs = zip(sizes, self._matches, strict=True)
        return any(matches >= size * self._repeats for size, matches in pairs)
