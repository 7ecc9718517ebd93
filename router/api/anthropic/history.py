"""The content blocks of `system` and `messages`, and how each is added to a `History`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ....configs.api import Many
from ...frontend.conversation import ImageUrl, LenientBody, Part, PastCall, PastFunction, TextPart
from ..agents.bodies import BY_TYPE, Other
from ..agents.history import History, text_part, unreadable

# A system line that starts with this differs for each conversation. It is dropped, because it would
# keep conversations from sharing a cached prefix.
_BILLING = "x-anthropic-billing-header:"


class InlineSource(LenientBody):
    type: Literal["base64", "text"]
    media_type: str = "text/plain"
    data: str


class UrlSource(LenientBody):
    type: Literal["url"]
    url: str


class MediaBlock(LenientBody):
    type: Literal["image", "document"]
    source: Annotated[InlineSource | UrlSource | Other, BY_TYPE]
    title: str | None = None


class SearchResultBlock(LenientBody):
    type: Literal["search_result"]
    source: str
    title: str
    content: Many[TextPart]


class ToolReferenceBlock(LenientBody):
    type: Literal["tool_reference"]
    tool_name: str


Readable = TextPart | MediaBlock | SearchResultBlock | ToolReferenceBlock | Other


class ThinkingBlock(LenientBody):
    type: Literal["thinking"]
    thinking: str
    signature: str | None = Field(None, description="The signature is never checked.")


class ToolUseBlock(LenientBody):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(LenientBody):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Annotated[Readable, BY_TYPE]] | None = None


class InputMessage(LenientBody):
    role: Literal["user", "assistant", "system"]
    content: (
        str | Many[Annotated[Readable | ThinkingBlock | ToolUseBlock | ToolResultBlock, BY_TYPE]]
    )


def add_system(history: History, system: str | list[TextPart]) -> None:
    """Add the system prompt to `history`, without any billing line."""
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    texts = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
    if parts := [text_part(text) for text in texts if text]:
        history.add("system", parts)


def add_message(history: History, message: InputMessage, field: str) -> None:
    """Add one message to `history`. Its tool results come first, each as a message of its own."""
    if isinstance(message.content, str):
        history.add(message.role, [text_part(message.content)])
        return
    rest = []
    for index, block in enumerate(message.content):
        where = f"{field}.content[{index}]"
        if isinstance(block, ToolResultBlock):
            history.add_result(block.tool_use_id, _result(history, block, where))
        elif isinstance(block, ThinkingBlock):
            history.add_reasoning(block.thinking)
        elif isinstance(block, ToolUseBlock):
            function = PastFunction(name=block.name, arguments=block.input)
            history.add_call(PastCall(id=block.id, function=function))
        elif message.role == "user" or not isinstance(block, Other):
            # This leaves out unknown blocks outside a user's turn, such as another server's
            # redacted thinking or hosted calls.
            rest.append((block, where))
    if rest:
        parts = [_part(history, block, where, of_tool=False) for block, where in rest]
        history.add(message.role, parts)


def _result(history: History, result: ToolResultBlock, field: str) -> list[Part]:
    if not isinstance(result.content, list):
        return [text_part(result.content or "")]
    return [
        _part(history, block, f"{field}.content[{index}]", of_tool=True)
        for index, block in enumerate(result.content)
    ]


def _part(history: History, block: Readable, field: str, of_tool: bool) -> Part:
    """Convert a block to a part of a chat message."""
    match block:
        case TextPart():
            return block
        case MediaBlock(type="image", source=InlineSource(type="base64") as source):
            url = ImageUrl(url=f"data:{source.media_type};base64,{source.data}")
            return history.image(url, field, of_tool)
        case MediaBlock(type="image", source=UrlSource(url=address)):
            return history.image(ImageUrl(url=address), field, of_tool)
        case MediaBlock(source=InlineSource(type="text", data=text)):
            return text_part(f"{block.title}\n{text}" if block.title else text)
        case SearchResultBlock():
            lines = [block.title, block.source, *(part.text for part in block.content)]
            return text_part("\n".join(lines))
        case ToolReferenceBlock():
            return text_part(block.tool_name)
    return unreadable(block.type, field, of_tool)
