"""Reading an answer as events while it arrives."""

from ....workers.protocol.outputs import FinishReason
from ..conversation import ToolUse
from ..events import Event, Finish, Reasoning, Text
from .json_calls import CallParser
from .reasoning import ReasoningParser, Thinking
from .tools import FALLBACK, ToolFormat


class ChoiceParser:
    """Reasoning comes first, then text and calls. With no arguments, all of it is text."""

    def __init__(
        self,
        thinking: Thinking = Thinking.OVER,
        use: ToolUse | None = None,
        form: ToolFormat = FALLBACK,
    ) -> None:
        self._reasoning = None if thinking is Thinking.OVER else ReasoningParser(thinking)
        self._calls = use and CallParser(form, use)

    def feed(self, text: str, finish: FinishReason | None) -> list[Event]:
        events: list[Event] = []
        if self._reasoning:
            reasoning, text = self._reasoning.feed(text, last=finish is not None)
            if reasoning:
                events.append(Reasoning(reasoning))
        if self._calls:
            events += self._calls.feed(text, finish)
        elif text:
            events.append(Text(text))
        if finish:
            called = finish == "stop" and self._calls and self._calls.called
            events.append(Finish("tool_calls" if called else finish))
        return events
