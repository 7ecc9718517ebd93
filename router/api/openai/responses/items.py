"""The items of a request's `input`, and how each is added to a `History`."""

from typing import Annotated, Literal

from .....configs.api import Many
from .....workers.common.protocol.errors import InvalidRequest
from ....frontend.conversation import (
    ImageUrl,
    LenientBody,
    Part,
    PastCall,
    PastFunction,
    RefusalPart,
)
from ....frontend.tools.custom import past_custom_call
from ...agents.bodies import BY_TYPE, Other
from ...agents.history import History, text_part, unreadable
from .tools import AnyTool, Toolbox, flat_name

_STORED = ("item_reference", "compaction")


class ItemText(LenientBody):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class ItemImage(LenientBody):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


Content = str | Many[Annotated[ItemText | ItemImage | RefusalPart | Other, BY_TYPE]]


class MessageItem(LenientBody):
    type: Literal["message", None] = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(LenientBody):
    type: Literal["reasoning"]
    content: Many[ItemText] | None = None
    summary: Many[ItemText] | None = None


class FunctionCallItem(LenientBody):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(LenientBody):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutputItem(LenientBody):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ToolsItem(LenientBody):
    type: Literal["additional_tools"]
    tools: Many[AnyTool]


Item = Annotated[
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | ToolsItem
    | Other,
    BY_TYPE,
]


def add_item(history: History, toolbox: Toolbox, item: Item, field: str) -> None:
    """Add one item to `history` or `toolbox`. Other types, such as hosted calls, are skipped."""
    match item:
        case MessageItem():
            history.add(item.role, _parts(history, item.content, f"{field}.content", of_tool=False))
        case ReasoningItem():
            history.add_reasoning("\n".join(p.text for p in item.content or item.summary or ()))
        case FunctionCallItem():
            name = flat_name(item.name, item.namespace)
            function = PastFunction(name=name, arguments=item.arguments)
            history.add_call(PastCall(id=item.call_id, function=function))
        case CustomCallItem():
            name = flat_name(item.name, item.namespace)
            history.add_call(past_custom_call(item.call_id, name, item.input))
        case CallOutputItem():
            history.add_result(
                item.call_id, _parts(history, item.output, f"{field}.output", of_tool=True)
            )
        case ToolsItem():
            toolbox.add(item.tools)
        case Other() if item.type in _STORED:
            raise not_stored(f"{field} is of the type {item.type!r}", field)


def not_stored(what: str, field: str) -> InvalidRequest:
    """Return the error for a request that refers to stored state."""
    return InvalidRequest(
        f"{what}, but this server stores nothing. Send the whole history in input; its prefix is "
        "cached.",
        field,
    )


def _parts(history: History, content: Content, field: str, of_tool: bool) -> list[Part]:
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for index, part in enumerate(content):
        if isinstance(part, ItemImage):
            url = ImageUrl(url=part.image_url, detail=part.detail)
            parts.append(history.image(url, f"{field}[{index}]", of_tool))
        elif isinstance(part, Other):
            parts.append(unreadable(part.type, f"{field}[{index}]", of_tool))
        else:
            parts.append(text_part(part.text))
    return parts
