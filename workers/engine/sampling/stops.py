"""Checks one answer's stops token by token, and holds back text that may belong to one."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Generic, TypeVar

from ...common.protocol.outputs import FinishReason
from ...common.protocol.requests import Stops
from .detokenizer import Decode, Detokenizer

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


class StopChecker:
    """What `add` returns depends on the tokens alone, so replaying them rebuilds this state."""

    __slots__ = (
        *("_held", "_openers", "_opening", "_runs", "_sizes", "_stops", "_strings", "_tail"),
        *("_text", "finish_reason", "length"),
    )

    def __init__(self, stops: Stops, decode: Decode, prompt: Sequence[int]) -> None:
        self.length = 0
        self.finish_reason: FinishReason | None = None
        self._stops = stops
        self._text = Detokenizer(decode, prompt)
        self._openers = {stop[0] for stop in (*stops.strings, *stops.token_sequences)}
        if self._openers:
            self._strings, self._runs = StopIndex(stops.strings), StopIndex(stops.token_sequences)
        self._held = ""
        self._opening = 0  # no stop string can start earlier in the held text
        self._tail: tuple[int, ...] = ()  # the last tokens, while they begin a stop sequence
        self._sizes: tuple[int, ...] = ()  # the length of each one's text

    def fork(self) -> "StopChecker":
        twin = copy(self)
        twin._text = copy(self._text)
        return twin

    def add(self, token: int, completes: bool = False) -> str:
        """Return the text that is now certain. `completes` says that a grammar ends here."""
        stops = self._stops
        self.length += 1
        if token in stops.token_ids:
            self.finish_reason = "stop"
            piece = (self._text.add(token) if stops.in_text else "") + self._text.flush()
        else:
            piece = self._text.add(token)
            if completes or self.length >= stops.max_tokens:
                self.finish_reason = "stop" if completes else "length"
                piece += self._text.flush()
        if (openers := self._openers) and (
            self._held or self._tail or token in openers or not openers.isdisjoint(piece)
        ):
            return self._release(token, piece)
        return piece

    def _release(self, token: int, piece: str) -> str:
        old, text = len(self._held), self._held + piece
        tail, sizes = (*self._tail, token), (*self._sizes, len(piece))
        if self.length > self._stops.min_tokens and (
            self._strings.ends_in(text, len(piece)) or self._runs.ends_in(tail, 1)
        ):
            strings, runs = self._stops.strings, self._stops.token_sequences
            cuts = [(text.find(stop, max(0, old - len(stop) + 1)), len(stop)) for stop in strings]
            lengths = [sum(sizes[-len(run) :]) for run in runs if tail[-len(run) :] == run]
            cuts += [(len(text) - length, length) for length in lengths]
            self.finish_reason, (start, length) = "stop", min(cut for cut in cuts if cut[0] >= 0)
            return text[: start + length if self._stops.in_text else start]
        if self.finish_reason:
            return text
        first, opening = self._runs.opening(tail), self._strings.opening(text, self._opening)
        self._tail, self._sizes = tail[first:], sizes[first:]
        certain = min(opening, len(text) - sum(self._sizes))
        self._held, self._opening = text[certain:], opening - certain
        return text[:certain]
