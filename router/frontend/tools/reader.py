"""Reading text that arrives in pieces as if it were all there.

A step that needs more text yields, and its parser resumes it with the next piece. No step's result
depends on where the text was cut, and none looks at a character more than a few times.
"""

import re
import string
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from ....workers.common.protocol.outputs import FinishReason
from .markers import Spelling

Result = TypeVar("Result")
Step = Generator[None, None, Result]
Sink = Callable[[str], object]


class Reader:
    def __init__(self, spelling: Spelling) -> None:
        self.finish: FinishReason | None = None
        self._spelling = spelling
        self._text, self._at, self._dropped = "", 0, 0

    @property
    def position(self) -> int:
        return self._dropped + self._at

    @property
    def cut(self) -> bool:
        """Whether the limit on tokens ended the answer here."""
        return self.finish == "length" and self._at == len(self._text)

    def add(self, text: str, finish: FinishReason | None) -> None:
        self._text, self._at, self._dropped = self._text[self._at :] + text, 0, self.position
        self.finish = finish

    def put_back(self, text: str) -> None:
        """Undo the reading of `text`."""
        self._dropped = self.position - len(text)
        self._text, self._at = text + self._text[self._at :], 0

    def until(self, markers: tuple[str, ...], sink: Sink, tidy: bool = False) -> Step[str | None]:
        """Give `sink` the text before the first marker, and return that marker, or None at the end.

        With `tidy`, the start of a marker that the limit cut short is dropped.
        """
        whole, opening, longest = _patterns(markers)
        while True:
            text, end = self._text, len(self._text)
            if self.finish is None or (tidy and self.finish == "length"):
                held = opening.search(text, max(self._at, end - longest))
                if held and (self.finish is None or self._is_markup(held[0], markers)):
                    end = held.start()
            found = whole.search(text, self._at)
            if found and found.start() < end:
                if self._spelling.imitates(found[0], self._dropped + found.start()):
                    self._give(found.start() + 1, sink)
                    continue
                self._give(found.start(), sink)
                self._at = found.end()
                return found[0]
            self._give(end, sink)
            if self.finish:
                self._at = len(text)
                return None
            yield

    def text_until(self, *markers: str) -> Step[tuple[str, str | None]]:
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def peek(self, *markers: str) -> Step[str | None]:
        """The marker that comes next, if any does."""
        whole, opening, _ = _patterns(markers)
        while self.finish is None and (
            self._at == len(self._text) or opening.match(self._text, self._at)
        ):
            yield
        found = whole.match(self._text, self._at)
        return found[0] if found and not self._spelling.imitates(found[0], self.position) else None

    def take(self, *markers: str) -> Step[str | None]:
        marker = yield from self.peek(*markers)
        self._at += len(marker or "")
        return marker

    def skip(self, characters: str = string.whitespace) -> Step[str]:
        pieces: list[str] = []
        while True:
            other = _any_but(characters).search(self._text, self._at)
            self._give(other.start() if other else len(self._text), pieces.append)
            if other or self.finish:
                return "".join(pieces)
            yield

    def outside_quotes(
        self, markers: tuple[str, ...], sink: Sink, quotes: tuple[str, ...] = ('"',)
    ) -> Step[str | None]:
        """As `until`, but a marker in a quoted string is only text."""
        while (quote := (yield from self.until(markers + quotes, sink))) in quotes:
            sink(quote)
            while found := (yield from self.until((quote, "\\" + quote, "\\\\"), sink)):
                sink(found)
                if found == quote:
                    break
        return quote

    def json_object(self, sink: Sink, depth: int = 0) -> Step[bool]:
        """Pass on an object, without judging what is inside. Return whether it closed."""
        while found := (yield from self.outside_quotes(("{", "}", "<"), sink)):
            if found == "<":  # a tag: the model never closed the object
                self._at -= 1
                break
            sink(found)
            depth += 1 if found == "{" else -1
            if depth == 0:
                return True
        return False

    def _give(self, end: int, sink: Sink) -> None:
        if end > self._at:
            sink(self._text[self._at : end])
            self._at = end

    def _is_markup(self, start: str, markers: tuple[str, ...]) -> bool:
        """A token comes whole, so what only looks like the start of one is text."""
        split = self._spelling.markers.split
        return any(
            marker.startswith(start) and (split(marker)[0] or len(split(start)) > 1)
            for marker in markers
        )


@lru_cache(1024)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For any of them, and for the start of one at the end of a text."""
    starts = {marker[:end] for marker in markers for end in range(1, len(marker))}
    whole, opening = (
        "|".join(map(re.escape, sorted(each, key=len, reverse=True))) or "(?!)"
        for each in (markers, starts)
    )
    return re.compile(whole), re.compile(rf"(?:{opening})\Z"), max(map(len, markers), default=0)


@lru_cache(64)
def _any_but(characters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(characters)}]")
