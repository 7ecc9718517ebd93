"""Tools in a chat completion: reads custom tools as functions, and writes the model's calls."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from ....configs.api import Many
from ...frontend.conversation import LenientBody, Message, Name, PastCall, Tool, ToolChoice
from ...frontend.events import CallArguments, CallStart
from ...frontend.tools.custom import InputGrammar, InputReader, custom_tool, past_custom_call


class CustomFormat(LenientBody):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


class Custom(LenientBody):
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class CustomTool(LenientBody):
    type: Literal["custom"]
    custom: Custom


class CustomInput(LenientBody):
    name: str
    input: str


class PastCustomCall(LenientBody):
    id: str | None = None
    custom: CustomInput


def _as_tool(tool: Tool | CustomTool) -> Tool:
    if isinstance(tool, Tool):
        return tool
    custom = tool.custom
    return custom_tool(
        custom.name, custom.description, custom.format.grammar if custom.format else None
    )


def _as_call(call: PastCall | PastCustomCall) -> PastCall:
    if isinstance(call, PastCall):
        return call
    return past_custom_call(call.id, call.custom.name, call.custom.input)


def _naming_functions(choice: Any) -> Any:
    """Rewrite a `tool_choice` that names custom tools so that it names them as functions."""
    match choice:
        case {"type": "custom", "custom": named}:
            return {"type": "function", "function": named}
        case {"allowed_tools": {"tools": list(tools)} as allowed}:
            return choice | {"allowed_tools": allowed | {"tools": [*map(_naming_functions, tools)]}}
    return choice


ChatTool = Annotated[Tool | CustomTool, AfterValidator(_as_tool)]
ChatToolChoice = Annotated[ToolChoice, BeforeValidator(_naming_functions)]


class ChatMessage(Message):
    tool_calls: Many[Annotated[PastCall | PastCustomCall, AfterValidator(_as_call)]] | None = None  # type: ignore[assignment]


class CallWriter:
    """Writes one choice's tool calls. A chunk has at most one entry for each call."""

    def __init__(self, custom_names: set[str]) -> None:
        self._custom_names = custom_names
        self._reader: InputReader | None = None  # set while the open call is to a custom tool
        self._index = 0

    def add(self, message: dict[str, Any], event: CallStart | CallArguments) -> None:
        """Add the start of a call, or more of its arguments, to `message`."""
        if isinstance(event, CallArguments):
            self._extend(message, self._reader.feed(event.text) if self._reader else event.text)
            return
        self.end(message)
        self._index = event.index
        self._reader = InputReader() if event.name in self._custom_names else None
        kind, field = self._names()
        call = {"index": event.index, "id": event.id, "type": kind}
        message.setdefault("tool_calls", []).append(call | {kind: {"name": event.name, field: ""}})

    def end(self, message: dict[str, Any]) -> None:
        """Add whatever was held back of the open call, which is now complete."""
        if self._reader:
            self._extend(message, self._reader.rest())

    def _extend(self, message: dict[str, Any], text: str) -> None:
        if text:
            kind, field = self._names()
            calls = message.setdefault("tool_calls", [{"index": self._index, kind: {field: ""}}])
            calls[-1][kind][field] += text

    def _names(self) -> tuple[str, str]:
        return ("custom", "input") if self._reader else ("function", "arguments")
