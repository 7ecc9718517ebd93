"""An n-gram index that finds where a sequence's last tokens have occurred in a text.

A lookup takes the same time however long the text is.
"""

from array import array
from collections.abc import Iterable

import numpy as np

LONGEST_MATCH = 32  # a match is not measured further back than this
SEPARATOR = -1  # stands between two texts, and matches no token

_ORDERS = (4, 2, 1)  # n-gram lengths, each with a hash table and a chain of earlier occurrences
_MULTIPLIER = 1_000_003
_FEWEST_BUCKETS = 1024
_BULK_TOKENS = 64  # adding more tokens than this may be quicker by rebuilding the index
_PROBES = 8  # how many occurrences in a chain one lookup tries


class Corpus:
    """A growing text with its index.

    A position is indexed under the n-grams that end just before it. For each n-gram length,
    `_latest` maps a hash bucket to its newest position, and `_earlier` maps a position to the one
    before it in the same bucket. Position 0 ends such a chain.
    """

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        # The separators let a match be extended backwards with no check for the start.
        self.tokens = array("i", [SEPARATOR] * max(_ORDERS))
        self.first = len(self.tokens)  # the position of the text's first token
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
        """Return recent positions that follow the end of `context`, with each match's length.

        Only the longest n-gram that has any match is used.
        """
        buckets = self._buckets(context, len(context))
        lengths = {}
        for order, bucket, latest, earlier in zip(
            _ORDERS, buckets, self._latest, self._earlier, strict=True
        ):
            position = latest[bucket]
            for _ in range(_PROBES):
                if not position:
                    break
                length = self.match_length(context, position)
                if length >= order:  # otherwise only the hashes are equal
                    lengths[position] = length
                position = earlier[position]
            if lengths:
                break
        return lengths

    def match_length(self, context: "array[int]", position: int) -> int:
        """Return how many tokens before `position` equal the last tokens of `context`."""
        tokens = self.tokens
        max_length = min(LONGEST_MATCH, len(context))
        length = 0
        while length < max_length and tokens[position - 1 - length] == context[-1 - length]:
            length += 1
        return length

    def _buckets(self, tokens: "array[int]", end: int) -> list[int]:
        """Return the hash bucket of the n-gram before `end`, for each n-gram length."""
        key = 0
        keys = [key]
        for back in range(1, max(_ORDERS) + 1):
            key = (key * _MULTIPLIER + (tokens[end - back] if back <= end else 0)) & self._mask
            keys.append(key)
        return [keys[order] for order in _ORDERS]

    def _reindex(self) -> None:
        """Rebuild the index in bulk, with hash tables large enough for twice the text."""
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
