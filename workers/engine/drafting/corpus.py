"""Finds where the end of a sequence has occurred in a text, in time that ignores its length."""

from array import array
from collections.abc import Iterable

import numpy as np

LONGEST_MATCH = 32

_ORDERS = (4, 2, 1)  # n-gram lengths, each with a hash table and a chain of earlier occurrences
_MULTIPLIER = 1_000_003
_FEWEST_BUCKETS = 1024
_BULK_TOKENS = 64
_PROBES = 8
SEPARATOR = -1


class Corpus:
    """A position stands for the n-grams that end just before it; position 0 ends a chain."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        # The separators let a match be extended backwards with no check for the start.
        self.tokens = array("i", [SEPARATOR] * max(_ORDERS))
        self.first = len(self.tokens)
        self.tokens.extend(tokens)
        self._reindex()

    def __len__(self) -> int:
        return len(self.tokens) - self.first

    @property
    def nbytes(self) -> int:
        return 4 * (len(self.tokens) + len(_ORDERS) * (len(self.tokens) + self._mask + 1))

    def extend(self, tokens: "array[int]") -> None:
        start = len(self.tokens)
        self.tokens += tokens
        if len(self.tokens) > self._mask or len(tokens) > max(_BULK_TOKENS, start):
            self._reindex()
            return
        for position in range(start, len(self.tokens)):
            buckets = self._buckets(self.tokens, position)
            for bucket, latest, earlier in zip(buckets, self._latest, self._earlier, strict=True):
                earlier.append(latest[bucket])
                latest[bucket] = position

    def matches(self, context: "array[int]") -> dict[int, int]:
        """Recent positions that follow the longest indexed ending, with each match's length."""
        buckets = self._buckets(context, len(context))
        found = {}
        for order, bucket, latest, earlier in zip(
            _ORDERS, buckets, self._latest, self._earlier, strict=True
        ):
            position = latest[bucket]
            for _ in range(_PROBES):
                if not position:
                    break
                if (length := self.match_length(context, position)) >= order:
                    found[position] = length
                position = earlier[position]
            if found:
                break
        return found

    def match_length(self, context: "array[int]", position: int) -> int:
        tokens, length, most = self.tokens, 0, min(LONGEST_MATCH, len(context))
        while length < most and tokens[position - 1 - length] == context[-1 - length]:
            length += 1
        return length

    def _buckets(self, tokens: "array[int]", end: int) -> list[int]:
        key, keys = 0, [0]
        for back in range(1, max(_ORDERS) + 1):
            key = (key * _MULTIPLIER + (tokens[end - back] if back <= end else 0)) & self._mask
            keys.append(key)
        return [keys[order] for order in _ORDERS]

    def _reindex(self) -> None:
        """Build tables with room to double, as `extend` would have one token at a time."""
        tokens = np.array(self.tokens, np.int64)
        size = max(_FEWEST_BUCKETS, 1 << (2 * len(tokens)).bit_length())
        positions = np.arange(self.first, len(tokens))
        self._mask = size - 1
        keys = [np.zeros_like(positions)]
        for back in range(1, max(_ORDERS) + 1):
            keys.append((keys[-1] * _MULTIPLIER + tokens[positions - back]) & self._mask)
        self._latest, self._earlier = [], []
        for order in _ORDERS:
            buckets, ordered = np.divmod(np.sort(keys[order] * size + positions), size)
            follows = buckets[1:] == buckets[:-1]
            latest, earlier = np.zeros(size, np.int32), np.zeros(len(tokens), np.int32)
            earlier[ordered[1:][follows]] = ordered[:-1][follows]
            np.maximum.at(latest, buckets, ordered.astype(np.int32))
            self._latest.append(array("i", latest.tobytes()))
            self._earlier.append(array("i", earlier.tobytes()))
