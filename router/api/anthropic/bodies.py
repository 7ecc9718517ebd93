"""The request bodies of the Messages API, and their translation for the front end."""

from typing import Annotated, Any, Literal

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
from ...frontend.options.unsupported import Unsupported
from ...frontend.options.validation import Strict
from ..agents.bodies import AgentBody
from ..agents.history import History
from ..openai.bodies import Bookkeeping
from .context_edits import ContextEdits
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
_HOSTED = Field(None, description="This is for tools that Anthropic hosts, which are left out.")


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


class ThinkingConfig(Strict):
    type: str = Field(description="Anything but `disabled` lets the model think.")
    budget_tokens: Count | None = None
    display: str | None = Field(None, description="`omitted` leaves the text of thinking out.")
    block_binding: Bookkeeping = None


class OutputFormat(LenientBody):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    effort: str | None = Field(
        None, description="This sets the reasoning effort, unless `thinking` is disabled."
    )
    format: OutputFormat | None = None
    task_budget: Annotated[Any, Unsupported("bound each answer with max_tokens")] = None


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
    context_management: ContextEdits | None = None
    stop_sequences: Many[StopString] | None = None
    server_timeout_minutes: int | None = Field(None, ge=1, le=1440)
    container: Any = _HOSTED
    mcp_servers: Any = _HOSTED
    metadata: Bookkeeping = None
    cache_control: Bookkeeping = None
    diagnostics: Bookkeeping = None
    inference_geo: Bookkeeping = None
    speed: Bookkeeping = None
    user_profile_id: Bookkeeping = None
    workspace_id: Bookkeeping = None
    billing_policy: Bookkeeping = None
    fallbacks: Bookkeeping = None
    fallback_credit_token: Bookkeeping = None
    anthropic_version: Bookkeeping = None
    anthropic_beta: Bookkeeping = None
    betas: Bookkeeping = None

    def as_conversation(self, history: History) -> Conversation:
        tools = tool_list(self.tools or [])
        reader = BlockReader(history, tools)
        reader.add_system(self.system)
        users = [index for index, message in enumerate(self.messages) if message.role == "user"]
        for index, message in enumerate(self.messages):
            is_cleared = message.clear_at == "next_user_message" and users and index < users[-1]
            if not is_cleared:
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
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        efforts = [config.effort for config in configs if config and config.effort]
        translated["reasoning_effort"] = efforts[-1] if efforts else None
        if self.thinking and self.thinking.type == "disabled":
            translated["reasoning_effort"] = "none"
        elif self.thinking:
            translated["enable_thinking"] = True
            translated["thinking_token_budget"] = self.thinking.budget_tokens
        if form := self.output_config.format or self.output_format:
            schema = PromisedSchema(schema=form.definition)
            translated["response_format"] = SchemaFormat(type="json_schema", json_schema=schema)
        if self.context_management:
            translated["keep_reasoning"] = self.context_management.keeps_reasoning
        if self.server_timeout_minutes and self.timeout is None:
            translated["timeout"] = 60.0 * self.server_timeout_minutes
        return self.options_with(**translated)


class MessagesBody(CountBody):
    max_tokens: TokenBudget = Field(
        description="The most tokens to generate. It is lowered to what fits, and to the server's "
        "bound. With 0, the prompt is only computed for the cache."
    )

    def as_options(self, **translated: Any) -> Options:
        options = super().as_options(stop=self.stop_sequences, token_ceiling=self.max_tokens or 1)
        options.max_tokens = None
        return options
