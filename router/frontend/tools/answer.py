"""What has been read of one answer, as events."""

import re
import secrets
from itertools import groupby
from typing import Any

from ..conversation import NAME, ToolUse
from ..events import CallArguments, CallStart, Event, Reasoning, Text

_NAME = re.compile(NAME)


class Answer:
    """White space next to markup belongs to the markup, so it is held until more text follows."""

    def __init__(self, use: ToolUse | None, strays: tuple[str, ...]) -> None:
        self.use = use
        self.strays = strays  # markers that mean nothing in the content, and are dropped from it
        self.enforced = bool(use and use.enforced)  # so no mistake needs forgiving
        self.calls = 0
        self.unfinished = False  # the last call lacks some of its arguments
        self.thoughts: list[tuple[int, int]] = []  # where each finished block of reasoning lies
        self.thinks_since: int | None = None
        self._functions = {each.name: each for each in use.functions} if use else {}
        self._events: list[Event] = []
        self._space: list[str] = []
        self._gap = ""  # the space between the last text and the markup after it
        self._said = self._thought = self._after_markup = self._trims = False

    def take_events(self) -> list[Event]:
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

    def say(self, text: str) -> None:
        text = self._trimmed(text)
        body = text.rstrip() if self.use or self.strays else text
        if body:
            self._events.append(Text("".join([self._gap, *self._space, body])))
            self._gap, self._space, self._said, self._after_markup = "", [], True, False
        if len(body) < len(text):
            self._space.append(text[len(body) :])

    def markup(self) -> None:
        if self._said and not self._after_markup:
            self._gap = "".join(self._space)
        self._space, self._after_markup = [], True

    def garbled(self, text: str, cut: bool) -> None:
        """What began as a call and is none. Unless the limit cut it short, it is content."""
        if not cut and not (self.use and self.use.required):
            for marker in self.strays:
                text = text.replace(marker, "")
            self.say(text)

    def close(self) -> None:
        if self._space and not self._after_markup:
            self._events.append(Text("".join(self._space)))

    def open_reasoning(self, position: int) -> None:
        self.markup()
        self.thinks_since, self._trims = position, True
        self._space = ["\n"] if self._thought else []

    def think(self, text: str) -> None:
        text = self._trimmed(text)
        if body := text.rstrip():
            self._events.append(Reasoning("".join([*self._space, body])))
            self._space, self._thought = [], True
        self._space.append(text[len(body) :])

    def close_reasoning(self, position: int) -> None:
        self.thoughts.append((self.thinks_since or 0, position))
        self.thinks_since, self._space, self._trims = None, [], True

    def remote_matches(self, name: str) -> bool:
        return name in self._functions

    def schema_of(self, name: str) -> dict[str, Any]:
        function = self._functions.get(name)
        return (function and function.parameters) or {}

    def call(self, name: str, arguments: str | None, own_id: str = "") -> bool:
        """Add a whole call, if that is what was read."""
        if self.use is None or not _NAME.fullmatch(name) or (arguments or "")[:1] != "{":
            return False
        self.begin_call(name, own_id)
        self.add_arguments(arguments or "")
        return True

    def begin_call(self, name: str, own_id: str = "") -> None:
        """An id that the model wrote ends ours, so that the next prompt can repeat it."""
        self.markup()
        self.calls += 1
        if self._counts:
            id = f"call_{secrets.token_hex(12)[len(own_id) :]}{own_id}"
            self._events.append(CallStart(self.calls - 1, id, name))

    def add_arguments(self, text: str) -> None:
        if self._counts:
            self._events.append(CallArguments(self.calls - 1, text))

    @property
    def _counts(self) -> bool:
        return self.calls == 1 or bool(self.use and self.use.parallel)

    def _trimmed(self, text: str) -> str:
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        return text
