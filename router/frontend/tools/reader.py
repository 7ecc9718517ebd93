"""Lets a parser read streamed text as if all of it had already arrived.

The reading methods are generators (`Step`s), called with `yield from`. A step that needs more text
yields, and the parser resumes it when the next piece has arrived. No step's result depends on where
the text was cut, and none looks at a character more than a few times.
"""

import re
import string
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

from ....workers.common.protocol.outputs import FinishReason
from .markers import TokenPositions

Result = TypeVar("Result")
Step = Generator[None, None, Result]
Sink = Callable[[str], object]


class Reader:
    """A cursor in the text of one answer. A `sink` is a callback that gets text as it is read."""

    def __init__(self, positions: TokenPositions) -> None:
        self.finish: FinishReason | None = None
        self._positions = positions
        self._text = ""
        self._cursor = 0  # the index in `_text` of the next character to read
        self._dropped = 0  # the answer's characters that come before `_text`

    @property
    def position(self) -> int:
        """The number of the answer's characters that have been read."""
        return self._dropped + self._cursor

    @property
    def truncated(self) -> bool:
        """Whether `max_tokens` ended the answer at the cursor."""
        return self.finish == "length" and self._cursor == len(self._text)

    def add(self, text: str, finish: FinishReason | None) -> None:
        """Appends the answer's next piece, and drops the text that has been read."""
        self._dropped += self._cursor
        self._text = self._text[self._cursor :] + text
        self._cursor = 0
        self.finish = "length" if finish == "abort" else finish  # Both cut the text short.

    def put_back(self, text: str) -> None:
        """Undoes the reading of `text`."""
        self._dropped = self.position - len(text)
        self._text = text + self._text[self._cursor :]
        self._cursor = 0

    def until(
        self, markers: tuple[str, ...], sink: Sink, drop_partial: bool = False
    ) -> Step[str | None]:
        """Reads through the first of `markers` and returns it, or None at the answer's end.

        `sink` gets the text before the marker. With `drop_partial`, the start of a marker that
        `max_tokens` cut short is dropped.
        """
        any_marker, partial_marker, longest = _patterns(markers)
        while True:
            text, end = self._text, len(self._text)
            if self.finish is None or (drop_partial and self.finish == "length"):
                # Hold back an end of the text that could be the start of a marker.
                partial = partial_marker.search(text, max(self._cursor, end - longest))
                if partial and (self.finish is None or self._is_markup(partial[0], markers)):
                    end = partial.start()
            match = any_marker.search(text, self._cursor)
            if match and match.start() < end:
                if self._positions.imitates(match[0], self._dropped + match.start()):
                    self._advance(match.start() + 1, sink)
                    continue
                self._advance(match.start(), sink)
                self._cursor = match.end()
                return match[0]
            self._advance(end, sink)
            if self.finish:
                self._cursor = len(text)
                return None
            yield

    def text_until(self, *markers: str) -> Step[tuple[str, str | None]]:
        """Like `until`, but returns the text together with the marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def peek(self, *markers: str) -> Step[str | None]:
        """Returns the marker at the cursor, or None, and consumes nothing."""
        any_marker, partial_marker, _ = _patterns(markers)
        while self.finish is None and (
            self._cursor == len(self._text) or partial_marker.match(self._text, self._cursor)
        ):
            yield
        match = any_marker.match(self._text, self._cursor)
        return match[0] if match and not self._positions.imitates(match[0], self.position) else None

    def take(self, *markers: str) -> Step[str | None]:
        """Consumes and returns the marker at the cursor, if there is one."""
        marker = yield from self.peek(*markers)
        self._cursor += len(marker or "")
        return marker

    def skip(self, characters: str = string.whitespace) -> Step[str]:
        """Consumes and returns the run of `characters` at the cursor."""
        pieces: list[str] = []
        while True:
            other = _any_but(characters).search(self._text, self._cursor)
            self._advance(other.start() if other else len(self._text), pieces.append)
            if other or self.finish:
                return "".join(pieces)
            yield

    def outside_quotes(
        self, markers: tuple[str, ...], sink: Sink, quotes: tuple[str, ...] = ('"',)
    ) -> Step[str | None]:
        """Like `until`, but a marker inside a quoted string is only text."""
        while (quote := (yield from self.until(markers + quotes, sink))) in quotes:
            sink(quote)
            while quoted := (yield from self.until((quote, "\\" + quote, "\\\\"), sink)):
                sink(quoted)
                if quoted == quote:
                    break
        return quote

    def json_object(self, sink: Sink, depth: int = 0) -> Step[bool]:
        """Passes a JSON object to `sink` without validating it, and returns whether it closed.

        `depth` is the number of its opening braces that have been read already.
        """
        while bracket := (yield from self.outside_quotes(("{", "}", "<"), sink)):
            if bracket == "<":  # a tag: the model never closed the object
                self._cursor -= 1
                break
            sink(bracket)
            depth += 1 if bracket == "{" else -1
            if depth == 0:
                return True
        return False

    def _advance(self, end: int, sink: Sink) -> None:
        if end > self._cursor:
            sink(self._text[self._cursor : end])
            self._cursor = end

    def _is_markup(self, start: str, markers: tuple[str, ...]) -> bool:
        """Whether `start`, at the end of a truncated answer, can be the start of a marker.

        A token arrives whole, so what only looks like the start of a marker's token is text.
        """
        split = self._positions.markers.split
        return any(
            marker.startswith(start) and (split(marker)[0] or len(split(start)) > 1)
            for marker in markers
        )


@lru_cache(1024)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Returns patterns for a whole marker and for a partial one, and the longest's length.

    The second pattern matches only at the end of a text.
    """
    starts = {marker[:end] for marker in markers for end in range(1, len(marker))}
    any_marker = re.compile(_longest_of(markers))
    partial_marker = re.compile(rf"(?:{_longest_of(starts)})\Z")
    return any_marker, partial_marker, max(map(len, markers), default=0)


def _longest_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


@lru_cache(64)
def _any_but(characters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(characters)}]")
