"""A conversation as chat templates know it. Every protocol is translated to this."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from ...configs.api import Many
from ...workers.common.protocol.errors import InvalidRequest
from .options.validation import Strict, shown

IMAGE_MARK = secrets.token_hex(16)  # stands for an image in a text, where no client can type it
NAME = "[A-Za-z0-9_.:/-]{1,128}"  # of a tool
_REASONING = ("reasoning", "thinking", "reasoning_text")  # other names of `reasoning_content`


class LenientBody(Strict):
    """Clients send back what they and other servers added to these, so that is passed over."""

    model_config = ConfigDict(extra="ignore")


class TextPart(LenientBody):
    type: Literal["text"]
    text: str


class RefusalPart(LenientBody):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(LenientBody):
    url: str = Field(description="A data URL, or one on a host in `images.allowed_hosts`.")
    detail: Literal["auto", "low", "high", "original"] | None = Field(
        None, description="`low` shows the model one tile."
    )


class ImagePart(LenientBody):
    type: Literal["image_url"]
    image_url: ImageUrl
    text: ClassVar[str] = IMAGE_MARK

    @field_validator("image_url", mode="before")
    @classmethod
    def _may_be_bare(cls, image_url: Any) -> Any:
        return {"url": image_url} if isinstance(image_url, str) else image_url


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class PastFunction(LenientBody):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(LenientBody):
    id: str | None = None
    function: PastFunction


class Message(LenientBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(
        None, description="Also read from `reasoning`, `thinking` and content parts of those types."
    )
    tool_calls: Many[PastCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _may_be_of_the_functions_api(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if fields.get("function_call") and not fields.get("tool_calls"):
            return fields | {"tool_calls": [{"function": fields["function_call"]}]}
        return fields | {"role": "tool"} if fields.get("role") == "function" else fields

    @model_validator(mode="before")
    @classmethod
    def _gathers_reasoning(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        thoughts = [fields.get(name) for name in _REASONING]
        if isinstance(parts := fields.get("content"), list):
            thoughts.append([part for part in parts if _is_thought(part)])
            fields = fields | {"content": [part for part in parts if not _is_thought(part)]}
        reasoning = fields.get("reasoning_content") or next(filter(None, map(_said, thoughts)), "")
        return fields | {"reasoning_content": reasoning} if reasoning else fields


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_REASONING, "redacted_thinking")


def _said(thought: Any) -> str:
    """A text, a part that holds one, or a list of such parts, which Mistral nests."""
    if isinstance(thought, list):
        return "".join(map(_said, thought))
    if isinstance(thought, dict):
        return _said([thought.get(name) for name in (*_REASONING, "text")])
    return thought if isinstance(thought, str) else ""


Name = Annotated[str, Field(pattern=f"^{NAME}$")]


class Function(LenientBody):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(LenientBody):
    type: Literal["function"]
    function: Function


class FunctionName(LenientBody):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: FunctionName


class ListedTool(LenientBody):
    type: Literal["function"]
    function: FunctionName


class Allowance(Strict):
    mode: Literal["auto", "required"]
    tools: Many[ListedTool] = Field(min_length=1)


class AllowedTools(Strict):
    """The model is shown all the tools, so the prompt stays the same, and can call only these."""

    type: Literal["allowed_tools"]
    allowed_tools: Allowance


ToolChoice = Literal["auto", "none", "required"] | NamedTool | AllowedTools


@dataclass(frozen=True, slots=True)
class ToolUse:
    """What one request lets its answers call."""

    functions: list[Function]
    required: bool
    parallel: bool
    enforced: bool = False  # by a grammar


class Conversation(Strict):
    """A field that is left unset gets the model's default."""

    messages: Many[Message] = Field(min_length=1)
    tools: Many[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None  # by default true
    continue_final_message: bool | None = None

    def image_urls(self) -> dict[str, ImageUrl]:
        """In order, by the field that holds each."""
        return {
            f"messages[{at}].content[{place}].image_url": part.image_url
            for at, message in enumerate(self.messages)
            if isinstance(message.content, list) and ImagePart in map(type, message.content)
            for place, part in enumerate(message.content)
            if isinstance(part, ImagePart)
        }

    def open_text(self) -> str | None:
        """The final message's text, if the answer is to continue it."""
        if not self.continue_final_message:
            return None
        if self.add_generation_prompt:
            raise InvalidRequest(
                "continue_final_message and add_generation_prompt are both true; at most one may "
                "be.",
                "continue_final_message",
            )
        return text_of(self.messages[-1].content)

    def tool_use(self, formatted: bool = False) -> ToolUse | None:
        """`formatted` says that an answer with no calls has a format to keep."""
        choice = self.tool_choice or "auto"
        functions = {tool.function.name: tool.function for tool in self.tools or ()}
        if len(functions) < len(self.tools or ()):
            raise InvalidRequest("Two tools have the same name; each needs its own.", "tools")
        parallel = self.parallel_tool_calls is not False
        if isinstance(choice, NamedTool):
            return ToolUse(_chosen([choice], functions), True, parallel=False, enforced=True)
        chosen = list(functions.values())
        if isinstance(choice, AllowedTools):
            chosen = _chosen(choice.allowed_tools.tools, functions)
            choice = choice.allowed_tools.mode
        if choice == "required" and not functions:
            raise InvalidRequest(
                "tool_choice is 'required', but there are no tools.", "tool_choice"
            )
        if choice == "none" or not functions:
            return None
        required, narrowed = choice == "required", len(chosen) < len(functions)
        enforced = required or narrowed or formatted or any(each.strict for each in chosen)
        return ToolUse(chosen, required, parallel, enforced)


def _chosen(
    tools: Sequence[NamedTool | ListedTool], functions: dict[str, Function]
) -> list[Function]:
    names = dict.fromkeys(tool.function.name for tool in tools)
    for name in names:
        if name not in functions:
            raise InvalidRequest(
                f"tool_choice names {shown(name)}, but tools has only {shown(list(functions))}.",
                "tool_choice",
            )
    return [functions[name] for name in names]


def text_of(content: str | list[Part] | list[TextPart] | None, separator: str = "\n") -> str:
    if isinstance(content, list):
        return separator.join(part.text for part in content)
    return content or ""
