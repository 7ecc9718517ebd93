"""Separates a model's reasoning block, such as `<think>...</think>`, from its answer."""

from dataclasses import dataclass
from enum import Enum, auto

from .answer import Answer
from .reader import Reader, Step
from .syntaxes.base import tags


class Thinking(Enum):
    """The state of the reasoning block when an answer starts."""

    POSSIBLE = auto()  # the model may open the block
    OPEN = auto()  # the prompt has opened it
    OVER = auto()  # the prompt has closed it, or the model does not reason


@dataclass(frozen=True, slots=True)
class ReasoningBlock:
    """The markup around reasoning, which comes first in an answer."""

    opener: str
    closer: str

    def after(self, prompt: str) -> Thinking:
        """Returns the state after `prompt`.

        Templates open the block to force reasoning, and close it to prevent it.
        """
        end = prompt.rstrip()
        if end.endswith(self.opener):
            return Thinking.OPEN
        return Thinking.OVER if end.endswith(tags(self.closer)) else Thinking.POSSIBLE

    def within(self, started: str) -> Thinking:
        """Returns the state of an answer that continues the text `started`."""
        opened = started.rfind(self.opener) > started.rfind(self.closer)
        return Thinking.OPEN if opened else Thinking.OVER

    def read(
        self,
        reader: Reader,
        answer: Answer,
        state: Thinking,
        call_opener: str | None,
        call_ends_block: bool,
    ) -> Step[None]:
        """Reads the reasoning block, if the answer starts with one.

        `call_opener` is the marker that begins a tool call. With `call_ends_block`, it ends the
        block too. Otherwise a call inside the block counts only if the model never closes the
        block.
        """
        if state is Thinking.POSSIBLE:
            space = yield from reader.skip()
            if not (yield from reader.take(self.opener)):
                reader.put_back(space)
                return
        answer.open_reasoning(reader.position)
        closers = tags(self.closer)
        tag = yield from reader.until(
            (*closers, call_opener) if call_opener else closers, answer.add_reasoning
        )
        if call_opener and tag == call_opener:
            if call_ends_block:
                rest, tag = "", None
            else:
                rest, tag = yield from reader.text_until(*closers)
            if call_ends_block or not (tag or reader.truncated):
                reader.put_back(call_opener + rest)
            else:
                answer.add_reasoning(call_opener + rest)
        answer.close_reasoning(reader.position - len(tag or ""))


THINK = ReasoningBlock("<think>", "</think>")
