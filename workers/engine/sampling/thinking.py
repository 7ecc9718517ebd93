"""Limits an answer's reasoning to a token budget, by forcing the markup that closes it."""

from copy import copy

from ...common.protocol.requests import ThinkingBudget
from .detokenizer import Decode

_MAX_MARKER_TOKENS = 32  # no marker that is ordinary text takes more


class ThinkingLimit:
    """Follows one answer's reasoning. Replaying the answer's tokens rebuilds this state."""

    def __init__(self, budget: ThinkingBudget, decode: Decode) -> None:
        self._budget = budget
        self._decode = decode
        self._text_closers = [each for each in budget.closers if isinstance(each, str)]
        self._open = not budget.opener  # whether the reasoning has begun
        self._over = False  # the reasoning has ended, or the answer began without any
        self._spent = 0  # tokens of reasoning
        self._closed = 0  # tokens of the closing markup that have been forced
        self._recent: tuple[int, ...] = ()

    @property
    def forced(self) -> int | None:
        """The token that has to come next, or None while the model may choose."""
        due = self._open and not self._over and self._spent >= self._budget.tokens
        return self._budget.closing[self._closed] if due else None

    def unforced_drafts(self, drafts: list[int]) -> int:
        """Return how many drafts can be tried with no forced token among them or next after."""
        ahead = copy(self)
        for count, draft in enumerate(drafts):
            ahead.add(draft)
            if self.forced is not None or ahead.forced is not None:
                return count
        return len(drafts)

    def add(self, token: int) -> None:
        if self._over:
            return
        self._recent = (*self._recent[1 - _MAX_MARKER_TOKENS :], token)
        if not self._open:
            text = self._decode(list(self._recent)).lstrip()
            opener = self._budget.opener
            self._open = text.startswith(opener)
            self._over = not (self._open or opener.startswith(text))
        elif token == self.forced:
            self._closed += 1
            self._over = self._closed == len(self._budget.closing)
        else:
            self._spent += 1
            text = self._decode(list(self._recent)) if self._text_closers else ""
            spells_closer = any(closer in text for closer in self._text_closers)
            self._over = token in self._budget.closers or spells_closer
