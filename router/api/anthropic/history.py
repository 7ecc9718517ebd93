"""The content blocks of `system` and `messages`, and how each is added to a `History`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ....configs.api import Many
from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.conversation import ImageUrl, LenientBody, Part, PastCall, PastFunction, TextPart
from ...frontend.options.validation import Strict
from ..agents.bodies import BY_TYPE, Other
from ..agents.history import History, text_part, unreadable
from ..agents.tools import ToolList
from .thinking import omitted_reasoning

# A system line that starts with this differs for each conversation. It is dropped, because it would
# keep conversations from sharing a cached prefix.
_BILLING = "x-anthropic-billing-header:"
# Blocks that only Anthropic can read, and the calls of tools that it hosts.
_PROVIDER_BLOCKS = ("redacted_thinking", "server_tool_use", "mcp_tool_use")


class InlineSource(LenientBody):
    type: Literal["base64", "text"]
    media_type: str = "text/plain"
    data: str


class UrlSource(LenientBody):
    type: Literal["url"]
    url: str


class ImageBlock(LenientBody):
    type: Literal["image"]
    source: Annotated[InlineSource | UrlSource | Other, BY_TYPE]


class BlocksSource(LenientBody):
    type: Literal["content"]
    content: str | Many[Annotated[TextPart | ImageBlock | Other, BY_TYPE]]


class Citations(LenientBody):
    enabled: bool | None = None


class DocumentBlock(LenientBody):
    type: Literal["document"]
    source: Annotated[InlineSource | BlocksSource | Other, BY_TYPE]
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class SearchResultBlock(LenientBody):
    type: Literal["search_result"]
    source: str
    title: str
    content: Many[TextPart]
    citations: Citations | None = None


class ToolReferenceBlock(LenientBody):
    type: Literal["tool_reference"]
    tool_name: str


Readable = TextPart | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock | Other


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
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


class MessageConfig(Strict):
    effort: str | None = Field(None, description="This sets the reasoning effort from here on.")


class InputMessage(LenientBody):
    role: Literal["user", "assistant", "system"]
    content: (
        str | Many[Annotated[Readable | ThinkingBlock | ToolUseBlock | ToolResultBlock, BY_TYPE]]
    ) = Field(default_factory=list)
    output_config: MessageConfig | None = None
    clear_at: Literal["next_user_message", "never"] | None = Field(
        None, description="This hides a system message once a user's message follows it."
    )

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if "content" not in self.model_fields_set and not self.output_config:
            raise ValueError("Each of messages needs content.")
        return self


class BlockReader:
    """Adds each message to a `History`, and loads the deferred tools that it refers to."""

    def __init__(self, history: History, tools: ToolList) -> None:
        self._history = history
        self._tools = tools

    def add_system(self, system: str | list[TextPart]) -> None:
        """Add the system prompt, without any billing line."""
        texts = [system] if isinstance(system, str) else [block.text for block in system]
        texts = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
        if parts := [text_part(text) for text in texts if text]:
            self._history.add("system", parts)

    def add_message(self, message: InputMessage, field: str) -> None:
        """Add one message. Its tool results come first, each as a message of its own."""
        history = self._history
        if isinstance(message.content, str):
            history.add(message.role, [text_part(message.content)])
            return
        rest = []
        for index, block in enumerate(message.content):
            where = f"{field}.content[{index}]"
            if isinstance(block, ToolResultBlock):
                history.add_result(block.tool_use_id, self._result(block, where))
            elif isinstance(block, ThinkingBlock):
                history.add_reasoning(block.thinking or omitted_reasoning(block.signature))
            elif isinstance(block, ToolUseBlock):
                self._tools.load(block.name)
                function = PastFunction(name=block.name, arguments=block.input)
                history.add_call(PastCall(id=block.id, function=function))
            elif not (block.type in _PROVIDER_BLOCKS or block.type.endswith("_tool_result")):
                rest.append((block, where))
        if rest:
            of_tool = message.role == "user" and history.ends_in_result
            parts = [part for block, where in rest for part in self._parts(block, where, of_tool)]
            history.add(message.role, parts)

    def _result(self, result: ToolResultBlock, field: str) -> list[Part]:
        parts = self._contents(result.content or "", f"{field}.content", of_tool=True)
        if result.is_error or result.status == "failed":
            return [text_part("The call failed."), *parts]
        return parts

    def _contents(self, content: str | Sequence[Readable], field: str, of_tool: bool) -> list[Part]:
        if isinstance(content, str):
            return [text_part(content)]
        return [
            part
            for index, block in enumerate(content)
            for part in self._parts(block, f"{field}[{index}]", of_tool)
        ]

    def _parts(self, block: Readable, field: str, of_tool: bool) -> list[Part]:
        """Convert a block to parts of a chat message."""
        if isinstance(block, DocumentBlock | SearchResultBlock) and not of_tool:
            _check_no_citations(block.citations, field)
        match block:
            case TextPart():
                return [block]
            case ImageBlock(source=InlineSource(type="base64") as source):
                url = ImageUrl(url=f"data:{source.media_type};base64,{source.data}")
                return [self._history.image(url, field)]
            case ImageBlock(source=UrlSource(url=address)):
                return [self._history.image(ImageUrl(url=address), field)]
            case DocumentBlock(
                source=InlineSource(type="text", data=content) | BlocksSource(content=content)
            ):
                heading = [text_part(text) for text in (block.title, block.context) if text]
                return heading + self._contents(content, f"{field}.source.content", of_tool)
            case SearchResultBlock():
                return [text_part(block.title), text_part(block.source), *block.content]
            case ToolReferenceBlock():
                self._tools.load(block.tool_name)
                return [text_part(block.tool_name)]
        return [unreadable(block.type, field, of_tool)]


def _check_no_citations(citations: Citations | None, field: str) -> None:
    if citations and citations.enabled:
        raise InvalidRequest(
            f"{field}.citations is enabled, but this server's answers carry no citations.",
            f"{field}.citations",
        )
