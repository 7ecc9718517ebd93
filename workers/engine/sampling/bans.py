"""Enforces a request's allowed tokens and banned token sequences, on top of any grammar."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy

import numpy as np

from ...common.protocol.requests import Bans
from ..mask_meter import MaskMeter
from .grammar import GrammarMatcher


class TokenFilter:
    """Wraps the request's `GrammarMatcher`, if it has one, and has the same methods.

    A banned run is a sequence of tokens. Only the answer's tokens count towards one, not the
    prompt's.
    """

    def __init__(self, bans: Bans, vocabulary: int, grammar: GrammarMatcher | None) -> None:
        self._grammar = grammar
        self._recent: tuple[int, ...] = ()  # the answer's last tokens
        # The last tokens of the banned runs, by the tokens before them.
        self._banned_by_prefix: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for run in bans.runs:
            self._banned_by_prefix[run[:-1]].append(run[-1])
        self._allowed = np.full(32 * -(-vocabulary // 32), not bans.allowed_ids)
        self._allowed[list(bans.allowed_ids)] = True
        self._allowed[self._banned_by_prefix.pop((), [])] = False
        self._allowed_bits = np.packbits(self._allowed, bitorder="little")
        self._prefix_lengths = {len(prefix) for prefix in self._banned_by_prefix}
        self._max_prefix_length = max(self._prefix_lengths, default=1)

    @property
    def meter(self) -> MaskMeter | None:
        return self._grammar.meter if self._grammar else None

    @property
    def takes_drafts(self) -> bool:
        return self._grammar is None or self._grammar.takes_drafts

    def fork(self) -> "TokenFilter":
        twin = copy(self)
        twin._grammar = self._grammar and self._grammar.fork()
        return twin

    def allowed_run(self, tokens: list[int]) -> int:
        """Return how many of `tokens` could follow one another from here."""
        count = self._grammar.allowed_run(tokens) if self._grammar else len(tokens)
        for index, token in enumerate(tokens[:count]):
            if not self._allowed[token] or token in self._banned_after(tokens[:index]):
                return index
        return count

    def masks(self, drafts: Sequence[int]) -> bytes:
        """Return a row of bits for the next token, and one for the token after each draft."""
        rows = np.tile(self._allowed_bits, (1 + len(drafts), 1))
        for index, row in enumerate(rows):
            if banned := self._banned_after(drafts[:index]):
                byte_indices, bits = np.divmod(banned, 8)
                np.bitwise_and.at(row, byte_indices, (255 ^ (1 << bits)).astype(np.uint8))
        if self._grammar:
            rows &= np.frombuffer(self._grammar.masks(drafts), np.uint8).reshape(rows.shape)
        return rows.tobytes()

    def add(self, token: int) -> bool:
        """Take a token, and return whether the grammar allows nothing more."""
        self._recent = (*self._recent, token)[-self._max_prefix_length :]
        return self._grammar is not None and self._grammar.add(token)

    def check(self) -> None:
        if self._grammar:
            self._grammar.check()

    def _banned_after(self, drafts: Sequence[int]) -> list[int]:
        """Return the tokens that would complete a banned run after the answer and `drafts`."""
        recent = (*self._recent, *drafts)
        return [
            token
            for n in self._prefix_lengths
            for token in self._banned_by_prefix.get(recent[-n:], ())
        ]
