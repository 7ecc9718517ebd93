"""Tells a marker's own token from the same characters spelled with ordinary tokens.

A marker is a piece of markup, such as `<tool_call>`. If the model has a token for it, only that
token is markup, so an answer can quote the marker as text.
"""

import codecs
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from ..templates.tokenizer import Tokenizer


class Markers:
    """The added tokens of a model that occur in some markup."""

    def __init__(self, tokenizer: Tokenizer, markup: Iterable[str]) -> None:
        joined = "\n".join(markup)
        self.tokenizer = tokenizer
        self.ids = {
            text: token
            for text, token in tokenizer.added_ids.items()
            if len(text) > 2 and not text[0].isalnum() and text.strip() == text and text in joined
        }
        self.special = {text for text, token in self.ids.items() if token in tokenizer.special_ids}
        # Workers leave special tokens out of the text, unless a request lists them as shown.
        self.shown = frozenset(self.ids[text] for text in self.special)
        choices = "|".join(map(re.escape, sorted(self.ids, key=len, reverse=True)))
        self._pattern = re.compile(f"({choices or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Splits text at marker tokens: ordinary text has the even indices, and tokens the odd."""
        return self._pattern.split(text)


class TokenPositions:
    """Maps an answer's tokens to character positions in its text, decoding them on demand."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.token_ids: list[int] = []
        self._pieces: list[str] = []
        self._edges = [0]  # token i is characters edges[i] to edges[i + 1]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def imitates(self, marker: str, position: int) -> bool:
        """Whether ordinary tokens spell a part of `marker` that the model has a token for."""
        for index, part in enumerate(self.markers.split(marker)):
            if index % 2:
                self._decode()
                first = bisect_right(self._edges, position) - 1
                spelled = "".join(self._pieces[first : first + len(part.encode())])
                # Token positions can drift from the parser's. If the tokens here do not spell the
                # marker, it is taken as real, so that drift never hides a real marker.
                confirmed = spelled.startswith(part, position - self._edges[first])
                if confirmed and self.token_ids[first] != self.markers.ids[part]:
                    return True
            position += len(part)
        return False

    def count(self, start: int, end: int) -> int:
        """Returns the number of tokens that lie wholly between two character positions."""
        self._decode()
        return max(0, bisect_right(self._edges, end) - 1 - bisect_left(self._edges, start))

    def _decode(self) -> None:
        """Decodes the tokens that have arrived since the last call."""
        tokenizer = self.markers.tokenizer
        for token in self.token_ids[len(self._pieces) :]:
            erased = token in tokenizer.special_ids and token not in self.markers.shown
            piece = "" if erased else self._decoder.decode(tokenizer.token_bytes(token))
            self._pieces.append(piece)
            self._edges.append(self._edges[-1] + len(piece))
