"""Converts a history of content blocks to the messages of a chat completion."""

from itertools import pairwise
from typing import Any

from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.conversation import (
    Conversation,
    ImagePart,
    ImageUrl,
    Message,
    Part,
    PastCall,
    TextPart,
    left_out_note,
    turn_starts,
)
from ...frontend.options.validation import shown


class History:
    """Collects chat messages. Adjacent reasoning, text and calls join into one assistant turn."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._reasoning: dict[int, list[str]] = {}  # by the index of its message
        self._image_fields: list[str] = []
        self._unanswered: dict[str | None, str] = {}  # the latest turn's calls' names, by id
        self._may_wait: list[str] = []  # the ids of the latest turn's asynchronous calls
        self._running: dict[str, str] = {}  # the names of those that were left unanswered, by id

    @property
    def ends_in_result(self) -> bool:
        """Whether the last message is a tool's, so that a user's turn may hold its attachments."""
        return bool(self._messages) and self._messages[-1].role == "tool"

    def messages(self) -> list[Message]:
        """Return the messages, once all have been added.

        Reasoning is joined only here, so that the cost of many reasoning blocks stays linear.
        """
        self._note_running_calls()
        for index, thoughts in self._reasoning.items():
            self._messages[index].reasoning_content = "\n".join(thoughts)
        return self._messages

    def add(self, role: Any, parts: list[Part]) -> None:
        if role == "assistant":
            content = self._answer().content
            assert isinstance(content, list)
            content += (part for part in parts if part.text)
        else:
            self._note_running_calls()
            self._messages.append(Message(role=role, content=parts))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._answer()
            self._reasoning.setdefault(len(self._messages) - 1, []).append(text)

    def add_call(self, call: PastCall, is_async: bool = False) -> None:
        answer = self._answer()
        answer.tool_calls = answer.tool_calls or []
        answer.tool_calls.append(call)
        self._unanswered[call.id] = call.function.name
        if is_async and call.id:
            self._may_wait.append(call.id)

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        if self._unanswered.pop(call_id, None) is None and call_id in self._running:
            label = text_part(f"The earlier call of {self._running.pop(call_id)} has finished:")
            self._messages.append(Message(role="tool", content=[label, *parts]))
            return
        self._messages.append(Message(role="tool", tool_call_id=call_id, content=parts))

    def add_result_without_id(self, name: str | None, parts: list[Part]) -> None:
        """Add the result of the first call that awaits one, or else a report from a tool."""
        call_id, awaited = next(iter(self._unanswered.items()), (None, None))
        if call_id is not None and name in (None, awaited):
            self.add_result(call_id, parts)
        else:
            label = text_part(f"The tool {name} reports:" if name else "A tool reports:")
            self._messages.append(Message(role="tool", content=[label, *parts]))

    def image(self, url: ImageUrl, field: str) -> Part:
        """Return the part for an image, and note the client's `field` for error messages."""
        self._image_fields.append(field)
        return ImagePart(type="image_url", image_url=url)

    def image_names(self, conversation: Conversation) -> dict[str, str]:
        """Map each of the conversation's image fields to the client's name for it."""
        if not self._image_fields:
            return {}
        return dict(zip(conversation.image_urls(), self._image_fields, strict=True))

    def _note_running_calls(self) -> None:
        """Give a stand-in result to each asynchronous call that the conversation moves on from."""
        for call_id in self._may_wait:
            if name := self._unanswered.get(call_id):
                self.add_result(call_id, [text_part("The call is still running.")])
                self._running[call_id] = name
        self._may_wait = []

    def _answer(self) -> Message:
        """Return the assistant turn that is open, and start one if there is none."""
        if not self._messages or self._messages[-1].role != "assistant":
            self._note_running_calls()
            self._messages.append(Message(role="assistant", content=[]))
            self._unanswered = {}
        return self._messages[-1]


def without_old_reasoning(
    messages: list[Message], kept_turns: int, counts_every_turn: bool = False
) -> tuple[list[Message], int]:
    """Return the messages with reasoning only in the last turns, and how many turns lost theirs.

    A turn that has no reasoning is one of the `kept_turns` only with `counts_every_turn`.
    """
    turns = [
        [index for index in range(start, end) if messages[index].reasoning_content]
        for start, end in pairwise([0, *turn_starts(messages), len(messages)])
    ]
    counted = turns if counts_every_turn else [turn for turn in turns if turn]
    cleared = [turn for turn in counted[:-kept_turns] if turn]
    edited = list(messages)
    for turn in cleared:
        for index in turn:
            edited[index] = messages[index].model_copy(update={"reasoning_content": None})
    return edited, len(cleared)


def text_part(text: str) -> Part:
    return TextPart(type="text", text=text)


def unreadable(kind: str, field: str, of_tool: bool) -> Part:
    """Refuse content that the model cannot read, or return a note if a tool produced it.

    A client cannot take a tool's result back, so refusing one would fail every later turn too.
    """
    if of_tool:
        return left_out_note(kind)
    raise InvalidRequest(
        f"{field} is of the type {shown(kind)}, but this server reads only text, and images "
        "given as data or by URL.",
        field,
    )
