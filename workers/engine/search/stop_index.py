"""Looks text or tokens up among a request's stops, in time that ignores their number."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Generic, TypeVar

Run = TypeVar("Run", str, tuple[int, ...])


class StopIndex(Generic[Run]):
    def __init__(self, stops: Iterable[Run]) -> None:
        self._forward: list[Run] = sorted(stops)
        self._longest = max(map(len, self._forward), default=0)
        self._backward: list[Run] = []  # none begins another, so only one can begin a given run
        for stop in sorted(stop[::-1] for stop in self._forward):
            if not (self._backward and _begins(self._backward[-1], stop)):
                self._backward.append(stop)

    def ends_in(self, recent: Run, last: int) -> bool:
        """Whether a stop ends at one of the `last` items."""
        stops, backward = self._backward, recent[::-1]
        for back in range(last if stops else 0):
            rest = backward[back:]
            if (at := bisect_right(stops, rest)) and _begins(stops[at - 1], rest):
                return True
        return False

    def opening(self, recent: Run, earliest: int = 0) -> int:
        """Where the longest ending of `recent` that begins a longer stop starts."""
        stops, end = self._forward, len(recent)
        for start in range(max(earliest, end - self._longest + 1), end):
            rest = recent[start:]
            if (at := bisect_right(stops, rest)) < len(stops) and _begins(rest, stops[at]):
                return start
        return end


def _begins(start: Run, whole: Run) -> bool:
    return whole[: len(start)] == start
