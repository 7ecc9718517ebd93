"""Keeps an answer to the allowed tokens and from the banned runs, on top of any grammar."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy

import numpy as np

from ...common.protocol.requests import Bans
from ..mask_meter import MaskMeter
from .grammar import GrammarMatcher


class TokenFilter:
    """It stands in a grammar's place. Only the answer's own tokens count towards a run."""

    def __init__(self, bans: Bans, vocabulary: int, grammar: GrammarMatcher | None) -> None:
        self._grammar = grammar
        self._recent: tuple[int, ...] = ()
        self._after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for run in bans.runs:
            self._after[run[:-1]].append(run[-1])
        self._allowed = np.full(32 * -(-vocabulary // 32), not bans.all_but)
        self._allowed[list(bans.all_but)] = True
        self._allowed[self._after.pop((), [])] = False
        self._bits = np.packbits(self._allowed, bitorder="little")
        self._lengths = {len(start) for start in self._after}
        self._longest = max(self._lengths, default=1)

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
        count = self._grammar.allowed_run(tokens) if self._grammar else len(tokens)
        for at, token in enumerate(tokens[:count]):
            if not self._allowed[token] or token in self._banned_after(tokens[:at]):
                return at
        return count

    def masks(self, drafts: Sequence[int]) -> bytes:
        rows = np.tile(self._bits, (1 + len(drafts), 1))
        for at, row in enumerate(rows):
            if banned := self._banned_after(drafts[:at]):
                places, bits = np.divmod(banned, 8)
                np.bitwise_and.at(row, places, (255 ^ 1 << bits).astype(np.uint8))
        if self._grammar:
            rows &= np.frombuffer(self._grammar.masks(drafts), np.uint8).reshape(rows.shape)
        return rows.tobytes()

    def add(self, token: int) -> bool:
        self._recent = (*self._recent, token)[-self._longest :]
        return self._grammar is not None and self._grammar.add(token)

    def check(self) -> None:
        if self._grammar:
            self._grammar.check()

    def _banned_after(self, drafts: Sequence[int]) -> list[int]:
        recent = (*self._recent, *drafts)
        return [token for n in self._lengths for token in self._after.get(recent[-n:], ())]
