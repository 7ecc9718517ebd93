"""What the engine knows of the tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial

from ..step import SuppressedTokens
from .detokenizer import Decode


@dataclass(frozen=True)
class Vocabulary:
    """A model's token ids, how to decode them, and those that are treated specially."""

    size: int
    decode: Callable[..., str]
    reasoning: tuple[int, int] | None = None  # drafts are refused between these two tokens
    special: frozenset[int] = frozenset()  # what `decode` leaves out, unless it is told not to
    suppressed: SuppressedTokens = field(default_factory=SuppressedTokens)
    spare: int = 0  # ids after the last, which have logits only for adapters that add tokens

    @property
    def num_logits(self) -> int:
        """The length of a row of logits, and so of a token mask."""
        return self.size + self.spare

    def decoder(self, shown: frozenset[int]) -> Decode:
        """Return a decoding function that leaves out all special tokens but `shown`."""
        return _decoder_without(self.decode, self.special - shown) if shown else self.decode


@lru_cache  # requests that share a decoder share what it has decoded
def _decoder_without(decode: Callable[..., str], hidden: frozenset[int]) -> Decode:
    decode_all = partial(decode, skip_special_tokens=False)
    return lambda tokens: decode_all([each for each in tokens if each not in hidden])
