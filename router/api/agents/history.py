"""Converts a history of content blocks to the messages of a chat completion."""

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
)
from ...frontend.options.validation import shown


class History:
    """Collects chat messages. Adjacent reasoning, text and calls join into one assistant turn.

    Content that the model cannot read is refused, unless a tool returned it. In that case the model
    gets a note instead: the client cannot take a tool's result back, so every later turn would
    fail.
    """

    def __init__(self, sees_images: bool) -> None:
        self._messages: list[Message] = []
        self._reasoning: dict[int, list[str]] = {}  # by the index of its message
        self._sees_images = sees_images
        self._image_fields: list[str] = []

    def messages(self) -> list[Message]:
        """Return the messages, once all have been added.

        Reasoning is joined only here, so that the cost of many reasoning blocks stays linear.
        """
        for index, thoughts in self._reasoning.items():
            self._messages[index].reasoning_content = "\n".join(thoughts)
        return self._messages

    def add(self, role: Any, parts: list[Part]) -> None:
        if role == "assistant":
            content = self._answer().content
            assert isinstance(content, list)
            content += (part for part in parts if part.text)
        else:
            self._messages.append(Message(role=role, content=parts))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._answer()
            self._reasoning.setdefault(len(self._messages) - 1, []).append(text)

    def add_call(self, call: PastCall) -> None:
        answer = self._answer()
        answer.tool_calls = answer.tool_calls or []
        answer.tool_calls.append(call)

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        self._messages.append(Message(role="tool", tool_call_id=call_id, content=parts))

    def image(self, url: ImageUrl, field: str, of_tool: bool) -> Part:
        """Return the part for an image, and note the client's `field` for error messages."""
        if of_tool and not self._sees_images:
            return unreadable("image", field, of_tool)
        self._image_fields.append(field)
        return ImagePart(type="image_url", image_url=url)

    def image_names(self, conversation: Conversation) -> dict[str, str]:
        """Map each of the conversation's image fields to the client's name for it."""
        if not self._image_fields:
            return {}
        return dict(zip(conversation.image_urls(), self._image_fields, strict=True))

    def _answer(self) -> Message:
        """Return the assistant turn that is open, and start one if there is none."""
        if not self._messages or self._messages[-1].role != "assistant":
            self._messages.append(Message(role="assistant", content=[]))
        return self._messages[-1]


def text_part(text: str) -> Part:
    return TextPart(type="text", text=text)


def unreadable(kind: str, field: str, of_tool: bool) -> Part:
    """Refuse content that the model cannot read, or return a note if a tool produced it."""
    if of_tool:
        return text_part(f"[The tool's {kind} is left out: this model cannot read it.]")
    raise InvalidRequest(
        f"{field} is of the type {shown(kind)}, but this server reads only text, and images "
        "given as data or by URL.",
        field,
    )
