"""The types of the items in a request's `input`."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from .....configs.api import Many
from ....frontend.conversation import LenientBody, RefusalPart
from ....frontend.options.unsupported import Unsupported
from ...agents.bodies import BY_TYPE, Other
from .tools import AnyTool

_SET_IN_REQUEST = Unsupported("a configuration_update can change only the reasoning effort")


class ItemText(LenientBody):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class AgentText(LenientBody):
    """What one Codex agent wrote to another. Only OpenAI's own server encrypts it."""

    type: Literal["encrypted_content"]
    text: str = Field(alias="encrypted_content")


class ItemImage(LenientBody):
    type: Literal["input_image"]
    image_url: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None


Content = str | Many[Annotated[ItemText | AgentText | ItemImage | RefusalPart | Other, BY_TYPE]]


class MessageItem(LenientBody):
    type: Literal["message", None] = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    status: str | None = Field(None, description="An assistant's unfinished message is continued.")


class AgentMessageItem(LenientBody):
    type: Literal["agent_message"]
    author: str
    recipient: str
    content: Content


class TimeItem(LenientBody):
    type: Literal["current_time_reminder"]
    current_time: str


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
    is_async: bool | None = Field(None, alias="async")


class CustomCallItem(LenientBody):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str
    is_async: bool | None = Field(None, alias="async")


class BuiltInCallItem(LenientBody):
    type: Literal["shell_call", "local_shell_call", "apply_patch_call", "tool_search_call"]
    call_id: str | None = None
    arguments: dict[str, Any] = Field(
        validation_alias=AliasChoices("arguments", "action", "operation")
    )
    execution: Literal["client", "server"] = "client"


class CallOutputItem(LenientBody):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Content


class LocalShellOutputItem(LenientBody):
    type: Literal["local_shell_call_output"]
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))
    output: str


class ShellOutcome(LenientBody):
    type: Literal["exit", "timeout"]
    exit_code: int = 0


class CommandOutput(LenientBody):
    stdout: str = ""
    stderr: str = ""
    outcome: ShellOutcome


class ShellOutputItem(LenientBody):
    type: Literal["shell_call_output"]
    call_id: str
    output: Many[CommandOutput]


class PatchOutputItem(LenientBody):
    type: Literal["apply_patch_call_output"]
    call_id: str
    status: Literal["completed", "failed"]
    output: str | None = None


class SearchOutputItem(LenientBody):
    type: Literal["tool_search_output"]
    call_id: str | None = None
    execution: Literal["client", "server"] = "client"
    tools: Many[AnyTool]


class ToolsItem(LenientBody):
    type: Literal["additional_tools"]
    tools: Many[AnyTool]


class Effort(LenientBody):
    effort: str | None = Field(None, description="`none` turns thinking off.")
    experimental: Annotated[Any, Unsupported("reasoning ends with its response")] = None


class ConfigurationItem(LenientBody):
    type: Literal["configuration_update"]
    reasoning: Effort = Effort()
    text: Annotated[Any, _SET_IN_REQUEST] = None
    tools: Annotated[Any, _SET_IN_REQUEST] = None


class ItemReference(LenientBody):
    type: Literal["item_reference"]
    id: str


def _with_reference_type(item: Any) -> Any:
    """Give a bare id its type. Otherwise an item without a type is a message."""
    if isinstance(item, dict) and not item.get("type") and "id" in item and "role" not in item:
        return item | {"type": "item_reference"}
    return item


Item = Annotated[
    MessageItem
    | AgentMessageItem
    | TimeItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | BuiltInCallItem
    | CallOutputItem
    | LocalShellOutputItem
    | ShellOutputItem
    | PatchOutputItem
    | SearchOutputItem
    | ToolsItem
    | ConfigurationItem
    | ItemReference
    | Other,
    BY_TYPE,
    BeforeValidator(_with_reference_type),
]
