"""The request body of the Responses API, and its translation for the front end."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from .....configs.api import Count, Many
from .....workers.common.protocol.errors import InvalidRequest
from ....frontend.conversation import Conversation, LenientBody
from ....frontend.options.options import JsonSchema, Options, PlainFormat, SchemaFormat, Verbosity
from ....frontend.options.unsupported import Unsupported
from ....frontend.options.validation import Strict
from ...agents.bodies import AgentBody
from ...agents.history import History, text_part, without_old_reasoning
from ...agents.reply import ReplyOptions
from ..bodies import Bookkeeping
from .history import ItemReader
from .items import Effort, Item, MessageItem
from .tools import AnyChoice, AnyTool, Toolbox, is_hosted

# The client's name for each of the front end's fields, for error messages.
NAMES = {
    "messages": "input",
    "token_ceiling": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_LOGPROBS = "message.output_text.logprobs"


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    description: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None

    def as_response_format(self) -> PlainFormat | SchemaFormat:
        if self.type != "json_schema":
            return PlainFormat(type=self.type)
        schema = JsonSchema(
            name=self.name, description=self.description, schema=self.definition, strict=self.strict
        )
        return SchemaFormat(type=self.type, json_schema=schema)


class TextConfig(Strict):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningConfig(Effort):
    model_config = ConfigDict(extra="forbid")

    summary: str | None = Field(None, description="If set, the summary is the whole reasoning.")
    generate_summary: str | None = Field(None, description="This means `summary`.")
    mode: Literal["standard"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = Field(
        None, description="Whose reasoning the prompt shows. By default the chat template decides."
    )

    @property
    def wanted_summary(self) -> str | None:
        summary = self.summary or self.generate_summary
        return None if summary == "none" else summary


class PromptCacheOptions(LenientBody):
    prewarm: bool | None = Field(
        None, description="If true, the prompt is only computed for the cache."
    )


class Compaction(Strict):
    type: Literal["compaction"]
    compact_threshold: Count | None = Field(None, description="A prompt this long is refused.")


class ImageOptions(Strict):
    context_compression: Literal["auto", "disabled"] | None = None


class ResponseBody(AgentBody):
    id_prefix = "resp_"

    input: str | Many[Item] = Field(default_factory=list)
    instructions: str | None = None
    tools: Many[AnyTool] | None = None
    tool_choice: AnyChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    max_output_tokens: Count | None = Field(
        None,
        description="The most tokens to generate. It is lowered to what fits, and to the server's "
        "bound.",
    )
    include: Many[str] | None = Field(None, description=f"`{_LOGPROBS}` asks for logprobs.")
    top_logprobs: int | None = Field(None, ge=0)
    metadata: dict[str, Any] | None = Field(None, description="The response repeats this.")
    store: bool = Field(True, description="If true, later requests can name the response.")
    previous_response_id: str | None = Field(
        None, description="`input` continues this stored response's conversation."
    )
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    truncation: Literal["auto", "disabled"] = Field(
        "disabled",
        description="With `auto`, a conversation that is too long loses its oldest turns.",
    )
    context_management: Many[Compaction] = Field(default_factory=list)
    image: ImageOptions | None = None
    max_tool_calls: Any = Field(None, description="This limits only hosted tools, and none is run.")
    client_metadata: Bookkeeping = None
    safety_identifier: Bookkeeping = None
    prompt_cache_retention: Bookkeeping = None
    access_programs: Bookkeeping = None
    storage_routing: Bookkeeping = None
    background_options: Bookkeeping = None
    conversation: Annotated[Any, Unsupported("use previous_response_id")] = None
    prompt: Annotated[Any, Unsupported("no prompts are stored; send instructions")] = None
    background: Annotated[Any, Unsupported("a response runs only while its client waits")] = None
    moderation: Annotated[Any, Unsupported("no moderation model is run")] = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or _LOGPROBS in (self.include or ())

    @property
    def compaction_thresholds(self) -> list[int]:
        return [
            each.compact_threshold for each in self.context_management if each.compact_threshold
        ]

    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input)]
        return self.input

    def translate(
        self, items: list[tuple[Item, str]], history: History, toolbox: Toolbox
    ) -> tuple[Conversation, Options]:
        """Translate the request. `items` is its whole history, with the field of each item."""
        toolbox.add(self.tools or [], "tools")
        if self.instructions:
            history.add("system", [text_part(self.instructions)])
        reader = ItemReader(history, toolbox)
        for item, field in items:
            reader.add(item, field)
        fields: dict[str, Any] = {"continue_final_message": True} if reader.finish() else {}
        if not (messages := history.messages()):
            raise InvalidRequest("input has no message; it needs at least one.", "input")
        if self.reasoning.context == "current_turn":
            messages, _ = without_old_reasoning(messages, 1, counts_every_turn=True)
        if self.tool_choice is not None:
            fields["tool_choice"] = toolbox.choice(self.tool_choice)
        if (tools := toolbox.shown()) or self.tools is not None:
            fields["tools"] = tools
        if self.parallel_tool_calls is not None:
            fields["parallel_tool_calls"] = self.parallel_tool_calls
        return Conversation(messages=messages, **fields), self._options(reader.effort)

    def _options(self, updated_effort: str | None) -> Options:
        options = self.options_with(
            token_ceiling=1 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            reasoning_effort=updated_effort or self.reasoning.effort,
            response_format=self.text.format and self.text.format.as_response_format(),
            logprobs=self.wants_logprobs or None,
            verbosity=self.text.verbosity,
            drop_oldest_turns=self.truncation == "auto",
            keep_reasoning=self.reasoning.context == "all_turns",
        )
        if not self.wants_logprobs:
            options.model_fields_set.discard("top_logprobs")
        return options

    def reply_options(self) -> ReplyOptions:
        only_warms = bool(self.prompt_cache_options.prewarm)
        return ReplyOptions(bool(self.stream), self.include_reasoning is not False, only_warms)

    def echo(self) -> dict[str, Any]:
        """Return the settings that a response repeats from its request."""
        tools = [_dumped(tool) for tool in self.tools or () if not is_hosted(tool)]
        choice = self.tool_choice or "auto"
        return {
            "instructions": self.instructions,
            "tools": tools,
            "tool_choice": choice if isinstance(choice, str) else _dumped(choice),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "max_output_tokens": self.max_output_tokens,
            "temperature": None if isinstance(self.temperature, list) else self.temperature,
            "top_p": self.top_p,
            "reasoning": {
                "effort": self.reasoning.effort,
                "summary": self.reasoning.wanted_summary,
                "context": self.reasoning.context,
            },
            "text": {"format": {"type": "text"}} | _dumped(self.text),
            "metadata": self.metadata or {},
            "truncation": self.truncation,
        }


def _dumped(value: Strict) -> dict[str, Any]:
    return value.model_dump(exclude_none=True, by_alias=True)
