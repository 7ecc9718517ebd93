"""Collects the content, reasoning and tool calls that a parser finds in one answer, as events."""

import re
import secrets
from itertools import groupby
from typing import Any

from ..conversation import NAME, ToolUse
from ..events import CallArguments, CallStart, Event, Reasoning, Text

_NAME = re.compile(NAME)


class Answer:
    """The output side of a streaming parser, for one choice.

    White space next to markup belongs to the markup, so it is held back until more text follows.
    """

    def __init__(self, tool_use: ToolUse | None, stray_markers: tuple[str, ...]) -> None:
        self.tool_use = tool_use
        self.stray_markers = stray_markers  # these are dropped from the content
        self.enforced = bool(tool_use and tool_use.enforced)  # a grammar rules out malformed calls
        self.calls = 0  # the number of calls begun so far
        self.unfinished = False  # the last call lacks some of its arguments
        self.reasoning_ranges: list[tuple[int, int]] = []  # the closed blocks' character ranges
        self.reasoning_start: int | None = None  # where the open block of reasoning starts
        self._functions = {each.name: each for each in tool_use.functions} if tool_use else {}
        self._events: list[Event] = []
        self._held_space: list[str] = []
        # The white space that came before the latest markup. It is emitted if more content follows.
        self._gap = ""
        self._has_content = False
        self._has_reasoning = False
        self._after_markup = False  # no content has followed the latest markup yet
        self._strips_leading_space = False

    def take_events(self) -> list[Event]:
        """Returns the events since the last call, with adjacent pieces of one kind joined."""
        events, self._events = self._events, []
        if len(events) < 2:
            return events
        merged: list[Event] = []
        for _, run in groupby(events, type):
            first, *rest = run
            if rest and isinstance(first, (Text, Reasoning, CallArguments)):
                first.text += "".join(each.text for each in rest)  # type: ignore[union-attr]
                rest = []
            merged += [first, *rest]
        return merged

    def add_content(self, text: str) -> None:
        """Adds text to the content."""
        text = self._without_leading_space(text)
        body = text.rstrip() if self.tool_use or self.stray_markers else text
        if body:
            self._events.append(Text("".join([self._gap, *self._held_space, body])))
            self._gap = ""
            self._held_space = []
            self._has_content = True
            self._after_markup = False
        if len(body) < len(text):
            self._held_space.append(text[len(body) :])

    def note_markup(self) -> None:
        """Records that markup was read here, so that the white space after it is dropped."""
        if self._has_content and not self._after_markup:
            self._gap = "".join(self._held_space)
        self._held_space = []
        self._after_markup = True

    def add_malformed_call(self, text: str, truncated: bool) -> None:
        """Handles text that began like a call but is not one.

        It becomes content, unless `max_tokens` has `truncated` it or the request requires a call.
        """
        if not truncated and not (self.tool_use and self.tool_use.required):
            for marker in self.stray_markers:
                text = text.replace(marker, "")
            self.add_content(text)

    def close(self) -> None:
        """Ends the answer, and emits any held white space that does not follow markup."""
        if self._held_space and not self._after_markup:
            self._events.append(Text("".join(self._held_space)))

    def open_reasoning(self, position: int) -> None:
        """Starts a reasoning block at a character position. A newline separates two blocks."""
        self.note_markup()
        self.reasoning_start = position
        self._strips_leading_space = True
        self._held_space = ["\n"] if self._has_reasoning else []

    def add_reasoning(self, text: str) -> None:
        """Adds text to the open reasoning block."""
        text = self._without_leading_space(text)
        if body := text.rstrip():
            self._events.append(Reasoning("".join([*self._held_space, body])))
            self._held_space = []
            self._has_reasoning = True
        self._held_space.append(text[len(body) :])

    def close_reasoning(self, position: int) -> None:
        self.reasoning_ranges.append((self.reasoning_start or 0, position))
        self.reasoning_start = None
        self._held_space = []
        self._strips_leading_space = True

    def has_function(self, name: str) -> bool:
        """Whether the request lets the model call a function of this name."""
        return name in self._functions

    def schema_of(self, name: str) -> dict[str, Any]:
        """Returns the schema of a function's parameters, which is empty for an unknown function."""
        function = self._functions.get(name)
        return (function and function.parameters) or {}

    def add_call(self, name: str, arguments: str | None, model_call_id: str = "") -> bool:
        """Adds a whole call and returns True, or returns False if these parts make no call."""
        if self.tool_use is None or not _NAME.fullmatch(name) or (arguments or "")[:1] != "{":
            return False
        self.begin_call(name, model_call_id)
        self.add_arguments(arguments or "")
        return True

    def begin_call(self, name: str, model_call_id: str = "") -> None:
        """Starts a call, whose arguments follow through `add_arguments`.

        An id that the model wrote becomes the end of ours, so that the next prompt can repeat it.
        """
        self.note_markup()
        self.calls += 1
        if self._reports_call:
            id = f"call_{secrets.token_hex(12)[len(model_call_id) :]}{model_call_id}"
            self._events.append(CallStart(self.calls - 1, id, name))

    def add_arguments(self, text: str) -> None:
        if self._reports_call:
            self._events.append(CallArguments(self.calls - 1, text))

    @property
    def _reports_call(self) -> bool:
        """Whether the client gets this call. Without parallel calls, it gets only the first."""
        return self.calls == 1 or bool(self.tool_use and self.tool_use.parallel)

    def _without_leading_space(self, text: str) -> str:
        if self._strips_leading_space:
            text = text.lstrip()
            self._strips_leading_space = not text
        return text
