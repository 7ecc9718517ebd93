"""Limits on the length of an encoder's input, and how a pair of texts is truncated."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..common.protocol.errors import InvalidRequest, TooLong

_MAX_CHARACTERS = 2**21  # in one text; tokenizing takes some hundred bytes for each character


@dataclass(frozen=True)
class TokenLimit:
    """The most tokens that an input may have, and whether a longer one is cut or refused."""

    tokens: int
    truncates: bool
    keeps_end: bool = False  # whether an input loses its beginning

    def cut(self, ids: Sequence[int], special_tokens: int) -> Sequence[int]:
        """Return the ids that fit beside so many special tokens."""
        room = self.tokens - special_tokens
        return ids[-room:] if self.keeps_end else ids[:room]

    def check(self, length: int, field: str, index: int, subject: str = "has") -> None:
        """Raise `TooLong` if an input is over the limit and may not be cut.

        The message reads "`field`[`index`] `subject` N tokens".
        """
        if length > self.tokens and not self.truncates:
            name = "The conversation" if field == "messages" else f"{field}[{index}]"
            message = (
                f"{name} {subject} {length} tokens, but the model takes at most "
                f"{self.tokens}. Shorten it, or set truncate_prompt_tokens."
            )
            raise TooLong(length, self.tokens, message, field)


def check_characters(text: str, field: str, index: int) -> None:
    """Refuse a text that would take too much memory to tokenize."""
    if len(text) > _MAX_CHARACTERS:
        name = f"{field}[{index}]" if field in ("input", "documents") else field
        raise InvalidRequest(
            f"{name} has {len(text)} characters, but a text may have at most "
            f"{_MAX_CHARACTERS}, even to be truncated.",
            field,
        )


def truncated_lengths(first: int, second: int, budget: int) -> tuple[int, int]:
    """Return the most tokens that each of two texts may keep, out of `budget` for both.

    The longer text is cut first, as in transformers.
    """
    shorter = min(first, second, budget // 2)
    return (shorter, budget - shorter) if first <= second else (budget - shorter, shorter)
