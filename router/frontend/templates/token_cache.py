"""Caches the tokens of a conversation's turns, so that a request tokenizes only its new ones.

A tokenizer first splits a text at its added tokens. So the pieces that start at such tokens have
the same ids whether they are tokenized separately or together.
"""

import re
from array import array
from collections import OrderedDict
from itertools import pairwise
from threading import Lock
from typing import Any

from ....workers.common.control_tokens import MARK
from ....workers.common.marked_encoder import MarkedEncoder

_BUDGET_BYTES = 128 << 20
_UNPROVEN_BYTES = 16 << 20  # the part of the budget for pieces that were seen only once
_ENTRY_BYTES = 400  # the overhead of one entry
_SHORTEST_TEXT = 4096  # characters; a shorter prompt is tokenized sooner than looked up

# A tenant, a salt and a piece of text. With the salt, timing tells nothing of another user's text.
_Key = tuple[str, str, str]


class TokenCache:
    """A thread-safe LRU cache from pieces of prompts to their tokens.

    A piece is "unproven" until it is seen a second time. Unproven pieces have a smaller budget of
    their own, so that one-off prompts cannot evict ongoing conversations.
    """

    def __init__(
        self,
        backend: Any,
        encoder: MarkedEncoder | None = None,
        budget_bytes: int = _BUDGET_BYTES,
        unproven_bytes: int = _UNPROVEN_BYTES,
    ) -> None:
        self._encode = (encoder or MarkedEncoder(backend)).ids
        self._starts = _turn_starts(backend)
        self._pieces: OrderedDict[_Key, array[int]] = OrderedDict()  # least recently used first
        self._unproven: OrderedDict[_Key, int] = OrderedDict()  # their sizes, oldest first
        self._spare_bytes = budget_bytes
        self._spare_unproven_bytes = unproven_bytes
        self._lock = Lock()

    def encode(self, text: str, salt: str, tenant: str = "") -> list[int]:
        """Tokenizes `text`, reusing the pieces cached for the same tenant and salt."""
        if len(text) < _SHORTEST_TEXT or self._starts is None:
            return self._encode([text])[0]
        starts = (match.start() for match in self._starts.finditer(text))
        # A marked token is a client's text, so no piece starts there.
        cuts = [0]
        cuts += (start for start in starts if not text.endswith(MARK, 0, start))
        cuts.append(len(text))
        keys = [(tenant, salt, text[start:end]) for start, end in pairwise(cuts) if start < end]
        known = self._recall(keys)
        new = [key for key in dict.fromkeys(keys) if key not in known]
        ids = self._encode([piece for _, _, piece in new])
        learnt = {key: array("i", each) for key, each in zip(new, ids, strict=True)}
        self._remember(learnt)
        known |= learnt
        return array("i", b"".join([known[key] for key in keys])).tolist()

    def forget(self, tenant: str | None) -> None:
        """Drops one tenant's text, or everyone's if `tenant` is None."""
        with self._lock:
            for key in [key for key in self._pieces if tenant in (None, key[0])]:
                self._forget(key)

    def _recall(self, keys: list[_Key]) -> dict[_Key, "array[int]"]:
        with self._lock:
            known = {key: self._pieces[key] for key in keys if key in self._pieces}
            for key in known:
                self._pieces.move_to_end(key)
                self._spare_unproven_bytes += self._unproven.pop(key, 0)
        return known

    def _remember(self, pieces: dict[_Key, "array[int]"]) -> None:
        with self._lock:
            for key, ids in pieces.items():
                if self._pieces.setdefault(key, ids) is ids:
                    size = self._unproven[key] = _size(key, ids)
                    self._spare_bytes -= size
                    self._spare_unproven_bytes -= size
            while self._spare_unproven_bytes < 0:
                self._forget(next(iter(self._unproven)))
            while self._spare_bytes < 0:
                self._forget(next(iter(self._pieces)))

    def _forget(self, key: _Key) -> None:
        self._spare_bytes += _size(key, self._pieces.pop(key))
        self._spare_unproven_bytes += self._unproven.pop(key, 0)


def _size(key: _Key, ids: "array[int]") -> int:
    return _ENTRY_BYTES + key[2].__sizeof__() + ids.itemsize * len(ids)


def _turn_starts(backend: Any) -> re.Pattern[str] | None:
    """Returns a pattern for the special tokens at which a text can safely be cut, or None.

    Those are the ones that the tokenizer matches wherever they are spelled, whatever precedes them.
    """
    added = backend.get_added_tokens_decoder().values()
    tails = {token.content[at:] for token in added for at in range(1, len(token.content))}
    heads = {tail[:end] for tail in tails for end in range(1, len(tail) + 1)}

    def overlaps_none(text: str) -> bool:
        return text not in heads and tails.isdisjoint(text[:end] for end in range(1, len(text)))

    plain = [t for t in added if t.special and not (t.normalized or t.lstrip or t.single_word)]
    starts = [re.escape(token.content) for token in plain if overlaps_none(token.content)]
    return re.compile("|".join(starts)) if starts else None
