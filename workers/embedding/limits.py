"""How long an input may be, and who gives way when it is cut."""

from dataclasses import dataclass

from ..common.protocol.errors import InvalidRequest, TooLong

_MOST_CHARACTERS = 2**21  # of one text: tokenizing takes some hundred bytes for each


@dataclass(frozen=True)
class Limit:
    tokens: int
    truncates: bool

    def check(self, length: int, field: str, index: int, subject: str = "has") -> None:
        if length > self.tokens and not self.truncates:
            however = (
                f"{field}[{index}] {subject} {length} tokens, but the model takes at most "
                f"{self.tokens}. Shorten it, or set truncate_prompt_tokens."
            )
            raise TooLong(length, self.tokens, however, field)


def check_characters(text: str, field: str, index: int) -> None:
    if len(text) > _MOST_CHARACTERS:
        name = f"{field}[{index}]" if field in ("input", "documents") else field
        raise InvalidRequest(
            f"{name} has {len(text)} characters, but a text may have at most "
            f"{_MOST_CHARACTERS}, even to be truncated.",
            field,
        )


def share(first: int, second: int, room: int) -> tuple[int, int]:
    """The most that each text may keep when the longer is cut first, as in transformers."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
