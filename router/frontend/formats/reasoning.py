"""Parting a model's reasoning block from its answer."""

from enum import Enum, auto

from .markup import split_at_tag

OPENER, CLOSER = "<think>", "</think>"


class Thinking(Enum):
    """Where an answer stands with its reasoning block."""

    POSSIBLE = auto()
    OPEN = auto()
    OVER = auto()

    @classmethod
    def after(cls, prompt: str) -> "Thinking":
        """Templates open the block to force reasoning, and close it to prevent it."""
        end = prompt.rstrip()
        if end.endswith(OPENER):
            return cls.OPEN
        return cls.OVER if end.endswith(CLOSER) else cls.POSSIBLE


class ReasoningParser:
    """However the text is cut into pieces, the parts add up to the same."""

    def __init__(self, state: Thinking) -> None:
        self._state = state
        self._held = ""
        self._after_tag = state is Thinking.OPEN

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state is Thinking.POSSIBLE:
            text = self._open(text, last)
        if self._state is Thinking.OPEN:
            reasoning, text = self._read(self._trimmed(text), last)
        return reasoning, self._trimmed(text)

    def _open(self, text: str, last: bool) -> str:
        start = text.lstrip()
        if start.startswith(OPENER):
            self._state, self._after_tag = Thinking.OPEN, True
            return start.removeprefix(OPENER)
        if OPENER.startswith(start) and not last:
            self._held = text
            return ""
        self._state = Thinking.OVER
        return text

    def _read(self, text: str, last: bool) -> tuple[str, str]:
        reasoning, tag, rest = split_at_tag(text, CLOSER)
        if tag:
            self._state, self._after_tag = Thinking.OVER, True
            return reasoning, rest
        self._held = rest
        return reasoning + rest.rstrip() if last else reasoning, ""

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text
