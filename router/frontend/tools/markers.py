"""Telling a marker's own token from the same characters spelled with ordinary tokens."""

import codecs
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from ..templates.tokenizer import Tokenizer


class Markers:
    """The tokens that a model has for parts of some markup."""

    def __init__(self, tokenizer: Tokenizer, markup: Iterable[str]) -> None:
        joined = "\n".join(markup)
        self.tokenizer = tokenizer
        self.ids = {
            text: token
            for text, token in tokenizer.added_ids.items()
            if len(text) > 2 and not text[0].isalnum() and text.strip() == text and text in joined
        }
        self.special = {text for text, token in self.ids.items() if token in tokenizer.special_ids}
        self.shown = frozenset(self.ids[text] for text in self.special)  # or workers erase them
        choices = "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True)))
        self._pattern = re.compile(f"({choices or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Ordinary text at the even places, and a token's text at the odd ones."""
        return self._pattern.split(text)


class Spelling:
    """Where an answer's tokens lie in its text. It decodes them only when it is asked."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.token_ids: list[int] = []
        self._pieces: list[str] = []
        self._edges = [0]  # token i is characters edges[i] to edges[i + 1]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def imitates(self, marker: str, position: int) -> bool:
        """Whether ordinary tokens spell a part of `marker` that the model has a token for."""
        for place, part in enumerate(self.markers.split(marker)):
            if place % 2:
                self._decode()
                first = bisect_right(self._edges, position) - 1
                spelled = "".join(self._pieces[first : first + len(part.encode())])
                # Only what the ids confirm counts, so a drift in positions loses no real marker.
                confirmed = spelled.startswith(part, position - self._edges[first])
                if confirmed and self.token_ids[first] != self.markers.ids[part]:
                    return True
            position += len(part)
        return False

    def count(self, start: int, end: int) -> int:
        """The tokens that lie wholly between two positions."""
        self._decode()
        return max(0, bisect_right(self._edges, end) - 1 - bisect_left(self._edges, start))

    def _decode(self) -> None:
        tokenizer = self.markers.tokenizer
        for token in self.token_ids[len(self._pieces) :]:
            erased = token in tokenizer.special_ids and token not in self.markers.shown
            piece = "" if erased else self._decoder.decode(tokenizer.token_bytes(token))
            self._pieces.append(piece)
            self._edges.append(self._edges[-1] + len(piece))
