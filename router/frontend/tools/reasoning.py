"""Parting a model's reasoning block from its answer."""

from dataclasses import dataclass
from enum import Enum, auto

from .answer import Answer
from .reader import Reader, Step
from .syntaxes.base import tags


class Thinking(Enum):
    """Where an answer stands with its reasoning block."""

    POSSIBLE = auto()
    OPEN = auto()
    OVER = auto()


@dataclass(frozen=True, slots=True)
class ReasoningBlock:
    """The markup round reasoning, which comes first in an answer."""

    opener: str
    closer: str

    def after(self, prompt: str) -> Thinking:
        """Templates open the block to force reasoning, and close it to prevent it."""
        end = prompt.rstrip()
        if end.endswith(self.opener):
            return Thinking.OPEN
        return Thinking.OVER if end.endswith(tags(self.closer)) else Thinking.POSSIBLE

    def within(self, started: str) -> Thinking:
        """For an answer that continues `started`."""
        opened = started.rfind(self.opener) > started.rfind(self.closer)
        return Thinking.OPEN if opened else Thinking.OVER

    def read(
        self, reader: Reader, answer: Answer, state: Thinking, call: str | None, ends: bool
    ) -> Step[None]:
        """`call` opens calls. In a block it `ends` the block, or else counts if none closes."""
        if state is Thinking.POSSIBLE:
            space = yield from reader.skip()
            if not (yield from reader.take(self.opener)):
                reader.put_back(space)
                return
        answer.open_reasoning(reader.position)
        closers = tags(self.closer)
        tag = yield from reader.until((*closers, call) if call else closers, answer.think)
        if call and tag == call:
            rest, tag = ("", None) if ends else (yield from reader.text_until(*closers))
            if ends or not (tag or reader.cut):
                reader.put_back(call + rest)
            else:
                answer.think(call + rest)
        answer.close_reasoning(reader.position - len(tag or ""))


THINK = ReasoningBlock("<think>", "</think>")
