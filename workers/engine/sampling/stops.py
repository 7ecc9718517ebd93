"""Checks an answer's stop conditions, and holds back text that may be the start of a stop."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Generic, TypeVar

from ...common.protocol.outputs import FinishReason
from ...common.protocol.requests import Stops
from .detokenizer import Decode, Detokenizer
from .repetition import RepetitionDetector

Run = TypeVar("Run", str, tuple[int, ...])  # a run of characters or of tokens
REPEATED = "repetition_detected"  # vLLM's `stop_reason`


class StopIndex(Generic[Run]):
    """Stop strings or stop token sequences, sorted so that many can be checked by bisection."""

    def __init__(self, stops: Iterable[Run]) -> None:
        self._forward: list[Run] = sorted(stops)
        self._longest = max(map(len, self._forward), default=0)
        # The stops reversed. None is a prefix of another, so only one can begin a given run.
        self._backward: list[Run] = []
        for stop in sorted(stop[::-1] for stop in self._forward):
            if not (self._backward and _is_prefix(self._backward[-1], stop)):
                self._backward.append(stop)

    def ends_in(self, recent: Run, last: int) -> bool:
        """Return whether a stop ends at one of the `last` items of `recent`."""
        stops, backward = self._backward, recent[::-1]
        if not stops:
            return False
        for back in range(last):
            rest = backward[back:]
            index = bisect_right(stops, rest)
            if index and _is_prefix(stops[index - 1], rest):
                return True
        return False

    def opening(self, recent: Run, earliest: int = 0) -> int:
        """Return where the longest suffix of `recent` starts that could grow into a stop."""
        stops, end = self._forward, len(recent)
        for start in range(max(earliest, end - self._longest + 1), end):
            rest = recent[start:]
            index = bisect_right(stops, rest)
            if index < len(stops) and _is_prefix(rest, stops[index]):
                return start
        return end


def _is_prefix(start: Run, whole: Run) -> bool:
    return whole[: len(start)] == start


class StopChecker:
    """Detokenizes one answer, and finds where and why it ends.

    Its state depends only on the tokens, so replaying them rebuilds it.
    """

    __slots__ = (
        "_held",
        "_openers",
        "_opening",
        "_repetition",
        "_runs",
        "_sizes",
        "_stops",
        "_strings",
        "_tail",
        "_text",
        "finish_reason",
        "length",
        "stop_string",
    )

    def __init__(self, stops: Stops, decode: Decode, prompt: Sequence[int]) -> None:
        self.length = 0  # in tokens
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None  # the stop string that ended it, or `REPEATED`
        self._stops = stops
        self._text = Detokenizer(decode, prompt)
        self._repetition = RepetitionDetector(stops.repetition) if stops.repetition else None
        # The characters and tokens that a stop begins with.
        self._openers = {stop[0] for stop in (*stops.strings, *stops.token_sequences)}
        if self._openers:
            self._strings = StopIndex(stops.strings)
            self._runs = StopIndex(stops.token_sequences)
        self._held = ""  # text that has not been sent, as it may belong to a stop
        self._opening = 0  # no stop string can start earlier in the held text
        self._tail: tuple[int, ...] = ()  # the last tokens, while they begin a stop sequence
        self._sizes: tuple[int, ...] = ()  # the length of each one's text

    def fork(self) -> "StopChecker":
        twin = copy(self)
        twin._text = copy(self._text)
        twin._repetition = self._repetition.fork() if self._repetition else None
        return twin

    def add(self, token: int, completes: bool = False) -> str:
        """Take a token, and return the text that can be sent. `completes` ends a grammar here."""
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
            elif (
                self._repetition and self._repetition.add(token) and self.length >= stops.min_tokens
            ):
                self.finish_reason = "length"
                self.stop_string = REPEATED
                piece += self._text.flush()
        openers = self._openers
        if openers and (
            self._held or self._tail or token in openers or not openers.isdisjoint(piece)
        ):
            return self._release(token, piece)
        return piece

    def _release(self, token: int, piece: str) -> str:
        """Check the held text and a new piece for stops, and return what can be sent."""
        text = self._held + piece
        tail = (*self._tail, token)
        sizes = (*self._sizes, len(piece))
        if self.length > self._stops.min_tokens and (
            self._strings.ends_in(text, len(piece)) or self._runs.ends_in(tail, 1)
        ):
            self.finish_reason = "stop"
            start, length = self._earliest_stop(text, tail, sizes)
            stop = text[start : start + length]
            self.stop_string = stop if stop in self._stops.strings else None
            return text[: start + length] if self._stops.in_text else text[:start]
        if self.finish_reason:
            return text
        first_open_token = self._runs.opening(tail)
        opening = self._strings.opening(text, self._opening)
        self._tail = tail[first_open_token:]
        self._sizes = sizes[first_open_token:]
        certain = min(opening, len(text) - sum(self._sizes))
        self._held = text[certain:]
        self._opening = opening - certain
        return text[:certain]

    def _earliest_stop(
        self, text: str, tail: tuple[int, ...], sizes: tuple[int, ...]
    ) -> tuple[int, int]:
        """Return the start and length in `text` of the first stop that the last token ends."""
        stops = []
        for string in self._stops.strings:
            start = text.find(string, max(0, len(self._held) - len(string) + 1))
            stops.append((start, len(string)))
        for run in self._stops.token_sequences:
            if tail[-len(run) :] == run:
                length = sum(sizes[-len(run) :])
                stops.append((len(text) - length, length))
        return min((start, length) for start, length in stops if start >= 0)
