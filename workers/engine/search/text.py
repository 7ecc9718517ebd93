"""Turns tokens into text as they come."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

_CONTEXT_TOKENS = 4
_MOST_OPEN_TOKENS = 64  # bounds the work for an endless run of invalid bytes
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes each token after a few earlier ones, since its text can depend on them."""

    __slots__ = ("_context", "_decode", "_given", "_open")

    _open: list[int]  # the tokens after the context

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        self._restart(list(prompt[-_CONTEXT_TOKENS:]))

    def add(self, token: int) -> str:
        """The new text, less any unfinished character at its end."""
        self._open = [*self._open, token]  # never changed in place: beams copy this object
        text = self._decode(self._context + self._open)
        whole = text if len(self._open) > _MOST_OPEN_TOKENS else text.rstrip(_BROKEN)
        piece = whole[self._given :]
        self._given += len(piece)
        if (piece and whole == text) or len(self._open) > _MOST_OPEN_TOKENS:
            self._restart(self._open)
        return piece

    def flush(self) -> str:
        """What `add` held back, at the end of the output."""
        return self._decode(self._context + self._open)[self._given :] if self._open else ""

    def _restart(self, context: list[int]) -> None:
        text = self._decode(context)
        self._context, self._given = ([], 0) if text.endswith(_BROKEN) else (context, len(text))
        self._open = []
