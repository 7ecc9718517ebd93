"""A conversation in the shape of OpenAI's chat API, to which every other API is translated."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from ...configs.api import Many
from ...workers.common.protocol.errors import InvalidRequest
from .options.validation import Strict, shown

# Stands for an image inside a message's text. It is random, so that no client can type it.
IMAGE_MARK = secrets.token_hex(16)
NAME = "[A-Za-z0-9_.:/-]{1,128}"  # the pattern of a tool's name
_REASONING_FIELDS = ("reasoning", "thinking", "reasoning_text")  # aliases of `reasoning_content`
# What each type of content part that no model here reads holds.
_UNREADABLE = {
    **dict.fromkeys(("video_url", "video", "input_video"), "video"),
    **dict.fromkeys(("audio_url", "audio", "input_audio"), "audio"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
}


class LenientBody(Strict):
    """An object whose unknown fields are ignored.

    Clients send back the fields that they and other servers have added to messages and tools.
    """

    model_config = ConfigDict(extra="ignore")


class TextPart(LenientBody):
    """A piece of text in a message's content."""

    type: Literal["text"]
    text: str


class RefusalPart(LenientBody):
    """An assistant's earlier refusal, which is read as text."""

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(LenientBody):
    """Where an image is, and in how much detail the model sees it."""

    url: str = Field(description="A data URL, or one on a host in `images.allowed_hosts`.")
    detail: Literal["auto", "low", "high", "original"] | None = Field(
        None, description="`low` shows the model a smaller image, in fewer tokens."
    )


class ImagePart(LenientBody):
    """An image in a message's content."""

    type: Literal["image_url"]
    image_url: ImageUrl
    text: ClassVar[str] = IMAGE_MARK

    @field_validator("image_url", mode="before")
    @classmethod
    def _accept_bare_url(cls, image_url: Any) -> Any:
        return {"url": image_url} if isinstance(image_url, str) else image_url


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


def left_out_note(kind: str) -> TextPart:
    """Returns the text that the model reads in place of a tool's attachment."""
    return TextPart(
        type="text", text=f"[The tool's {kind} is left out: this model cannot read it.]"
    )


def may_hold_attachments(roles: Sequence[Any], index: int) -> bool:
    """Returns whether a message is a tool's result, or the user's turn right after one.

    Most APIs allow only text in a result, so clients put a tool's files in that turn.
    """
    return roles[index] == "tool" or (
        roles[index] == "user" and roles[index - 1 : index] == ["tool"]
    )


def turn_starts(messages: Sequence["Message"]) -> list[int]:
    """Returns the index of each user's message that starts a turn, and so follows no tool result.

    Of several such messages in a row, only the first starts one.
    """
    starts = []
    previous = None  # the latest role that is not the system's
    for index, message in enumerate(messages):
        if message.role == "user" and previous in (None, "assistant"):
            starts.append(index)
        if message.role not in ("system", "developer"):
            previous = message.role
    return starts


def without_unreadable_parts(messages: Any) -> Any:
    """Puts a note in place of a tool's file, audio or video, and refuses anyone else's."""
    if not isinstance(messages, list):
        return messages
    roles = [each.get("role") if isinstance(each, dict) else None for each in messages]
    readable = list(messages)
    for index, message in enumerate(messages):
        if roles[index] and isinstance(parts := message.get("content"), list):
            of_tool = may_hold_attachments(roles, index)
            content = [
                _readable(part, of_tool, index, part_index) for part_index, part in enumerate(parts)
            ]
            readable[index] = message | {"content": content}
    return readable


def _readable(part: Any, of_tool: bool, message_index: int, part_index: int) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    if not (isinstance(kind, str) and kind in _UNREADABLE):
        return part
    if of_tool:
        return left_out_note(_UNREADABLE[kind]).model_dump()
    field = f"messages[{message_index}].content[{part_index}]"
    raise InvalidRequest(
        f"{field} is of the type {kind!r}, but this server reads only text and images, and no "
        f"{_UNREADABLE[kind]}.",
        field,
    )


class PastFunction(LenientBody):
    """The function and arguments of an earlier call."""

    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(LenientBody):
    """A tool call that the assistant made earlier in the conversation."""

    id: str | None = None
    function: PastFunction


class Message(LenientBody):
    """One message of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(
        None, description="Also read from `reasoning`, `thinking` and content parts of those types."
    )
    tool_calls: Many[PastCall] | None = None
    tool_call_id: str | None = None
    audio: None = Field(None, description="An earlier spoken answer is refused.")

    @model_validator(mode="before")
    @classmethod
    def _read_refusal_as_content(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not fields.get("refusal"):
            return fields
        content = fields.get("content") or []
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        return fields | {"content": [*parts, {"type": "refusal", "refusal": fields["refusal"]}]}

    @model_validator(mode="before")
    @classmethod
    def _accept_functions_api(cls, fields: Any) -> Any:
        """Translates OpenAI's older `function_call` field and `function` role."""
        if not isinstance(fields, dict):
            return fields
        if fields.get("function_call") and not fields.get("tool_calls"):
            return fields | {"tool_calls": [{"function": fields["function_call"]}]}
        return fields | {"role": "tool"} if fields.get("role") == "function" else fields

    @model_validator(mode="before")
    @classmethod
    def _gather_reasoning(cls, fields: Any) -> Any:
        """Moves an assistant's reasoning to `reasoning_content`, wherever the client put it."""
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        thoughts = [fields.get(name) for name in _REASONING_FIELDS]
        if isinstance(parts := fields.get("content"), list):
            thoughts.append([part for part in parts if _is_reasoning_part(part)])
            fields = fields | {"content": [part for part in parts if not _is_reasoning_part(part)]}
        texts = filter(None, map(_reasoning_text, thoughts))
        reasoning = fields.get("reasoning_content") or next(texts, "")
        return fields | {"reasoning_content": reasoning} if reasoning else fields


def _is_reasoning_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in (*_REASONING_FIELDS, "redacted_thinking")


def _reasoning_text(thought: Any) -> str:
    """Returns the text of a string, a content part, or a list of parts (as Mistral nests)."""
    if isinstance(thought, list):
        return "".join(map(_reasoning_text, thought))
    if isinstance(thought, dict):
        return _reasoning_text([thought.get(name) for name in (*_REASONING_FIELDS, "text")])
    return thought if isinstance(thought, str) else ""


Name = Annotated[str, Field(pattern=f"^{NAME}$")]


class Function(LenientBody):
    """A function that the model may call. `parameters` is a JSON schema."""

    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(LenientBody):
    """An entry of `tools`."""

    type: Literal["function"]
    function: Function


class FunctionName(LenientBody):
    """Refers to one of the request's functions."""

    name: str


class NamedTool(Strict):
    """A `tool_choice` that requires one call of this function."""

    type: Literal["function"]
    function: FunctionName


class ListedTool(LenientBody):
    """An entry of `allowed_tools`."""

    type: Literal["function"]
    function: FunctionName


class Allowance(Strict):
    """The tools that may be called, and whether a call is required."""

    mode: Literal["auto", "required"]
    tools: Many[ListedTool] = Field(min_length=1)


class AllowedTools(Strict):
    """The model is shown all the tools, so the prompt stays the same, and can call only these."""

    type: Literal["allowed_tools"]
    allowed_tools: Allowance


ToolChoice = Literal["auto", "none", "required"] | NamedTool | AllowedTools


@dataclass(frozen=True, slots=True)
class ToolUse:
    """The calls that one request allows or requires of its answers."""

    functions: list[Function]
    required: bool
    parallel: bool
    enforced: bool = False  # whether a grammar constrains the calls


class Conversation(Strict):
    """Messages and tools. A field that is left unset gets the model's default."""

    messages: Annotated[
        Many[Message], Field(min_length=1), BeforeValidator(without_unreadable_parts)
    ]
    tools: Many[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None  # by default true
    continue_final_message: bool | None = None

    def image_urls(self) -> dict[str, ImageUrl]:
        """Returns the images in order, keyed by the path of the field that holds each."""
        return {field: part.image_url for field, _, part in self._images()}

    def image_positions(self) -> dict[str, tuple[int, int]]:
        """Returns the indexes of each image's message and part, keyed as `image_urls` is."""
        return {field: position for field, position, _ in self._images()}

    def _images(self) -> list[tuple[str, tuple[int, int], ImagePart]]:
        return [
            (
                f"messages[{message_index}].content[{part_index}].image_url",
                (message_index, part_index),
                part,
            )
            for message_index, message in enumerate(self.messages)
            if isinstance(message.content, list) and ImagePart in map(type, message.content)
            for part_index, part in enumerate(message.content)
            if isinstance(part, ImagePart)
        ]

    def open_text(self) -> str | None:
        """Returns the final message's text if the answer is to continue it, or else None."""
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
        """Resolves `tools` and `tool_choice`. Returns None if the answer may call nothing.

        `formatted` says that an answer without calls must follow a `response_format`.
        """
        choice = self.tool_choice or "auto"
        functions = {tool.function.name: tool.function for tool in self.tools or ()}
        if len(functions) < len(self.tools or ()):
            raise InvalidRequest("Two tools have the same name; each needs its own.", "tools")
        parallel = self.parallel_tool_calls is not False
        if isinstance(choice, NamedTool):
            return ToolUse(
                _chosen_functions([choice], functions), True, parallel=False, enforced=True
            )
        chosen = list(functions.values())
        if isinstance(choice, AllowedTools):
            chosen = _chosen_functions(choice.allowed_tools.tools, functions)
            choice = choice.allowed_tools.mode
        if choice == "required" and not functions:
            raise InvalidRequest(
                "tool_choice is 'required', but there are no tools.", "tool_choice"
            )
        if choice == "none" or not functions:
            return None
        required = choice == "required"
        narrowed = len(chosen) < len(functions)
        enforced = required or narrowed or formatted or any(each.strict for each in chosen)
        return ToolUse(chosen, required, parallel, enforced)


def _chosen_functions(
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
    """Returns a message's content as one string, with `IMAGE_MARK` for each image."""
    if isinstance(content, list):
        return separator.join(part.text for part in content)
    return content or ""
