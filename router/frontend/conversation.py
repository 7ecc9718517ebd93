"""A conversation as chat templates know it. Every protocol is translated to this."""

import secrets
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator

from ...configs.api import Many
from ...workers.protocol.errors import InvalidRequest
from .validation import Strict, shown

IMAGE_MARK = secrets.token_hex(16)  # stands for an image in a text, where no client can type it


class Echoed(Strict):
    """Clients send back what they and other servers added to these, so that is passed over."""

    model_config = ConfigDict(extra="ignore")


class TextPart(Echoed):
    type: Literal["text"]
    text: str


class RefusalPart(Echoed):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(Echoed):
    url: str = Field(description="A data URL, or one on a host in `images.allowed_hosts`.")
    detail: Literal["auto", "low", "high", "original"] | None = Field(
        None, description="`low` shows the model one tile."
    )


class ImagePart(Echoed):
    type: Literal["image_url"]
    image_url: ImageUrl
    text: ClassVar[str] = IMAGE_MARK

    @field_validator("image_url", mode="before")
    @classmethod
    def _may_be_bare(cls, image_url: Any) -> Any:
        return {"url": image_url} if isinstance(image_url, str) else image_url


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class PastFunction(Echoed):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Echoed):
    id: str | None = None
    function: PastFunction


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[PastCall] | None = None
    tool_call_id: str | None = None


class Function(Echoed):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Echoed):
    type: Literal["function"]
    function: Function


class FunctionName(Echoed):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, slots=True)
class ToolUse:
    """What one request lets its answers call."""

    functions: list[Function]
    required: bool
    parallel: bool


class Conversation(Strict):
    """A field that is left unset gets the model's default."""

    messages: Many[Message] = Field(min_length=1)
    tools: Many[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None  # by default true

    def image_urls(self) -> dict[str, ImageUrl]:
        """In order, by the field that holds each."""
        return {
            f"messages[{at}].content[{place}].image_url": part.image_url
            for at, message in enumerate(self.messages)
            if isinstance(message.content, list)
            for place, part in enumerate(message.content)
            if isinstance(part, ImagePart)
        }

    def tool_use(self) -> ToolUse | None:
        choice = self.tool_choice or "auto"
        functions = {tool.function.name: tool.function for tool in self.tools or ()}
        if len(functions) < len(self.tools or ()):
            raise InvalidRequest("Two tools have the same name; each needs its own.", "tools")
        if isinstance(choice, NamedTool):
            name = choice.function.name
            if name not in functions:
                raise InvalidRequest(
                    f"tool_choice names {shown(name)}, but tools has only "
                    f"{shown(list(functions))}.",
                    "tool_choice",
                )
            return ToolUse([functions[name]], required=True, parallel=False)
        if choice == "required" and not functions:
            raise InvalidRequest(
                "tool_choice is 'required', but there are no tools.", "tool_choice"
            )
        if choice == "none" or not functions:
            return None
        parallel = self.parallel_tool_calls is not False
        return ToolUse(list(functions.values()), choice == "required", parallel)


def text_of(content: str | list[Part] | list[TextPart] | None, separator: str = "\n") -> str:
    if isinstance(content, list):
        return separator.join(part.text for part in content)
    return content or ""
