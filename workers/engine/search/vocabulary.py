"""What searches know of the tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .text import Decode


@dataclass(frozen=True)
class Vocabulary:
    size: int
    decode: Callable[..., str]
    reasoning: tuple[int, int] | None = None  # drafts are refused between these two tokens
    special: frozenset[int] = frozenset()  # what `decode` leaves out, unless it is told not to

    def decoder(self, shown: frozenset[int]) -> Decode:
        """One that keeps these special tokens."""
        if not shown:
            return self.decode
        special, decode = self.special, partial(self.decode, skip_special_tokens=False)
        return lambda tokens: decode(
            [each for each in tokens if each in shown or each not in special]
        )
