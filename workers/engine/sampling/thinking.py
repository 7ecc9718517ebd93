"""Bounds an answer's reasoning, by making it write the closing markup."""

from copy import copy

from ...common.protocol.requests import ThinkingBudget
from .detokenizer import Decode

_RECENT = 32  # tokens; no marker is spelled with more


class ThinkingLimit:
    """It depends on the answer's tokens alone, so replaying them rebuilds this state."""

    def __init__(self, budget: ThinkingBudget, decode: Decode) -> None:
        self._budget, self._decode = budget, decode
        self._spelled = [each for each in budget.closers if isinstance(each, str)]
        self._open, self._over = not budget.opener, False
        self._spent = self._closed = 0  # tokens of reasoning, and of the closing markup
        self._recent: tuple[int, ...] = ()

    @property
    def forced(self) -> int | None:
        """The token that has to come next."""
        due = self._open and not self._over and self._spent >= self._budget.tokens
        return self._budget.closing[self._closed] if due else None

    def unforced_drafts(self, drafts: list[int]) -> int:
        """How many drafts can be tried with no forced token among them or next after them."""
        ahead = copy(self)
        for count, draft in enumerate(drafts):
            ahead.add(draft)
            if self.forced is not None or ahead.forced is not None:
                return count
        return len(drafts)

    def add(self, token: int) -> None:
        if self._over:
            return
        self._recent = (*self._recent[1 - _RECENT :], token)
        if not self._open:
            text, opener = self._decode(list(self._recent)).lstrip(), self._budget.opener
            self._open = text.startswith(opener)
            self._over = not (self._open or opener.startswith(text))
        elif token == self.forced:
            self._closed += 1
            self._over = self._closed == len(self._budget.closing)
        else:
            self._spent += 1
            text = self._decode(list(self._recent)) if self._spelled else ""
            self._over = token in self._budget.closers or any(c in text for c in self._spelled)
