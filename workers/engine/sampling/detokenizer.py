"""Incremental detokenization: turns an answer's tokens into text as they are sampled."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import islice

Decode = Callable[[list[int]], str]

_CHARACTER_TOKENS = 4  # the most that one character can take: a token for each byte
_MAX_OPEN_TOKENS = 64  # bounds the work for an endless run of invalid bytes
_DECODERS = 16  # how many decoding functions have their pieces cached
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class _Pieces(dict[int, str]):
    """Caches the text that each token adds after whole characters, whatever the tokens before.

    The text is empty if the token has no text, or holds part of a character.
    """

    def __init__(self, decode: Decode) -> None:
        self._decode = decode

    def __missing__(self, token: int) -> str:
        twice = self._decode([token, token])  # the first may lose a space
        piece = self[token] = "" if _BROKEN in twice else twice[len(self._decode([token])) :]
        return piece


_pieces_of = lru_cache(_DECODERS)(_Pieces)


class Detokenizer:
    """Decodes each token after a few earlier ones, since its text can depend on them.

    A character that the prompt begins and the answer completes belongs to the answer.
    """

    __slots__ = (
        "_context",
        "_context_chars",
        "_decode",
        "_looked_up",
        "_open",
        "_pieces",
        "_sent_chars",
        "_whole",
    )

    _context: list[int]  # a few earlier tokens, which are decoded along with the open ones
    _context_chars: int  # the length of their text
    _sent_chars: int  # how much of the text of the context and the open tokens has been returned
    _open: list[int]  # the tokens after the context
    _whole: bool  # the text so far has been returned, and ends with a whole character
    _looked_up: int | None  # the last token, if its piece was cached; it is the next context

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        self._pieces = _pieces_of(decode)
        self._restart_after(prompt)

    def add(self, token: int) -> str:
        """Take a token, and return the new text without any unfinished character at its end."""
        if self._whole and (piece := self._pieces[token]):
            self._looked_up = token
            return piece
        if self._looked_up is not None:
            last_text = self._decode([self._looked_up])
            self._restart([self._looked_up], last_text, len(last_text))
        self._whole = False
        self._open = [*self._open, token]  # never changed in place: beams copy this object
        text = self._decode(self._context + self._open)
        overlong = len(self._open) > _MAX_OPEN_TOKENS
        whole = text if overlong else text.rstrip(_BROKEN)
        if piece := self._unsent(whole):
            self._sent_chars = len(whole)
        elif not _has_text(self._decode, token):
            self._open = self._open[:-1]
            return ""
        if overlong or (piece and whole == text):
            open_text = self._decode(self._open)
            if overlong or _BROKEN in open_text:
                self._restart_after(self._context + self._open)
            else:
                self._restart(self._open, open_text, len(open_text))
        return piece

    def flush(self) -> str:
        """Return the text that `add` has held back. Call this at the end of the answer."""
        return self._unsent(self._decode(self._context + self._open)) if self._open else ""

    def _unsent(self, text: str) -> str:
        start = self._sent_chars
        # Broken bytes at the context's end belong to the answer only if it has completed them.
        while start < self._context_chars and text.startswith(_BROKEN, start):
            start += 1
        return text[start:]

    def _restart(self, context: list[int], text: str, sent_chars: int) -> None:
        """Go on with no open tokens, after a context that decodes to `text`."""
        self._context = context
        self._context_chars = len(text)
        self._sent_chars = sent_chars
        self._open = []
        self._whole = bool(context) and _BROKEN not in text
        self._looked_up = None

    def _restart_after(self, tokens: Sequence[int]) -> None:
        """Go on after `tokens`, whose text counts as sent up to its last whole character."""
        context = _context(self._decode, tokens)
        text = whole = self._decode(context)
        if text.endswith(_BROKEN):
            shorter = (self._decode(context[:-cut]) for cut in range(1, _CHARACTER_TOKENS))
            whole = max((each.rstrip(_BROKEN) for each in (text, *shorter)), key=len)
        self._restart(context, text, len(whole))


def _has_text(decode: Decode, token: int) -> bool:
    return bool(decode([token, token]))  # a single leading space would be dropped


def _context(decode: Decode, tokens: Sequence[int]) -> list[int]:
    """Return the last few tokens that have text, from the start of a character.

    SentencePiece drops the space before the first token that has text. Its byte fallback breaks
    a whole run of bytes if the run starts or ends inside a character.
    """
    has_text = cache(partial(_has_text, decode))
    last = list(islice(filter(has_text, reversed(tokens)), 2 * _CHARACTER_TOKENS))[::-1]
    for start in range(min(_CHARACTER_TOKENS, len(last))):
        ends = range(start + 1, start + _CHARACTER_TOKENS + 1)
        if any(not decode(last[start:end]).startswith(_BROKEN) for end in ends):
            return last[start:]
    return last
