"""What searches know of the tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial

from ..step import SuppressedTokens
from .detokenizer import Decode


@dataclass(frozen=True)
class Vocabulary:
    size: int
    decode: Callable[..., str]
    reasoning: tuple[int, int] | None = None  # drafts are refused between these two tokens
    special: frozenset[int] = frozenset()  # what `decode` leaves out, unless it is told not to
    suppressed: SuppressedTokens = field(default_factory=SuppressedTokens)

    def decoder(self, shown: frozenset[int]) -> Decode:
        """One that keeps these special tokens."""
        return _without(self.decode, self.special - shown) if shown else self.decode


@lru_cache  # requests that share a decoder share what it has decoded
def _without(decode: Callable[..., str], hidden: frozenset[int]) -> Decode:
    keeping = partial(decode, skip_special_tokens=False)
    return lambda tokens: keeping([each for each in tokens if each not in hidden])
