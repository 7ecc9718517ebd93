"""The request bodies of the Messages API, and their translation for the front end."""

from typing import Any, Literal

from pydantic import Field

from ....configs.api import Count, Many, StopString, TokenBudget
from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.conversation import (
    Conversation,
    FunctionName,
    LenientBody,
    NamedTool,
    TextPart,
    text_of,
)
from ...frontend.options.options import Options, PromisedSchema, SchemaFormat
from ..agents.bodies import AgentBody
from ..agents.history import History
from .history import BlockReader, InputMessage
from .tools import AnyTool, tool_list

# The client's name for each of the front end's fields, for error messages.
NAMES = {
    "stop": "stop_sequences",
    "token_ceiling": "max_tokens",
    "response_format": "output_config.format",
    "reasoning_effort": "thinking",
    "enable_thinking": "thinking",
    "thinking_token_budget": "thinking.budget_tokens",
}


class MessagesToolChoice(LenientBody):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_fields(self) -> dict[str, Any]:
        """Return this choice as fields of a `Conversation`."""
        choice: Any = "required" if self.type == "any" else self.type
        if self.type == "tool":
            if self.name is None:
                raise InvalidRequest("tool_choice.name is required.", "tool_choice.name")
            choice = NamedTool(type="function", function=FunctionName(name=self.name))
        if self.disable_parallel_tool_use is None:
            return {"tool_choice": choice}
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}


class ThinkingConfig(LenientBody):
    type: str = Field(description="Anything but `disabled` lets the model think.")
    budget_tokens: Count | None = None
    display: str | None = Field(None, description="`omitted` leaves the text of thinking out.")


class OutputFormat(LenientBody):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(LenientBody):
    effort: str | None = Field(
        None, description="This sets the reasoning effort, unless `thinking` is disabled."
    )
    format: OutputFormat | None = None


class CountBody(AgentBody):
    id_prefix = "msg_"

    messages: Many[InputMessage] = Field(min_length=1)
    system: str | Many[TextPart] = ""
    tools: Many[AnyTool] | None = Field(
        None, description="Tools that Anthropic hosts are left out."
    )
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(
        None, description="This means `output_config.format`."
    )

    def as_conversation(self, history: History) -> Conversation:
        tools = tool_list(self.tools or [])
        reader = BlockReader(history, tools)
        reader.add_system(self.system)
        for index, message in enumerate(self.messages):
            reader.add_message(message, f"messages[{index}]")
        if not (messages := history.messages()):
            raise InvalidRequest("messages has no content; it needs some text.", "messages")
        fields = self.tool_choice.as_fields() if self.tool_choice else {}
        if self.tool_choice and self.tool_choice.name:
            tools.load(self.tool_choice.name)
        if self.tools is not None:
            fields["tools"] = tools.shown()
        last = messages[-1]
        # A final assistant turn prefills the answer.
        if last.role == "assistant" and not last.tool_calls:
            if text_of(last.content):
                fields["continue_final_message"] = True
            elif len(messages) > 1 and not last.reasoning_content:
                messages.pop()
        return Conversation(messages=messages, **fields)

    def as_options(self, **translated: Any) -> Options:
        translated["reasoning_effort"] = self.output_config.effort
        if self.thinking and self.thinking.type == "disabled":
            translated["reasoning_effort"] = "none"
        elif self.thinking:
            translated["enable_thinking"] = True
            translated["thinking_token_budget"] = self.thinking.budget_tokens
        if form := self.output_config.format or self.output_format:
            schema = PromisedSchema(schema=form.definition)
            translated["response_format"] = SchemaFormat(type="json_schema", json_schema=schema)
        return self.options_with(**translated)


class MessagesBody(CountBody):
    max_tokens: TokenBudget = Field(
        description="The most tokens to generate. It is lowered to what fits, and to the server's "
        "bound. With 0, the prompt is only computed for the cache."
    )
    stop_sequences: Many[StopString] | None = None

    def as_options(self, **translated: Any) -> Options:
        options = super().as_options(stop=self.stop_sequences, token_ceiling=self.max_tokens or 1)
        options.max_tokens = None
        return options
