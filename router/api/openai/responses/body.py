"""The request body of the Responses API, and its translation for the front end."""

from typing import Any, Literal

from pydantic import Field

from .....configs.api import Count, Many, TokenBudget
from .....workers.common.protocol.errors import InvalidRequest
from ....frontend.conversation import Conversation, LenientBody
from ....frontend.options.options import JsonSchema, Options, PlainFormat, SchemaFormat
from ...agents.bodies import AgentBody, Other
from ...agents.history import History, text_part
from ...generating import given_as
from .items import Item, add_item, not_stored
from .tools import AnyChoice, AnyTool, Toolbox

# The client's name for each of the front end's fields, for error messages.
NAMES = {
    "messages": "input",
    "token_ceiling": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
# These fields need state on the server, so they are refused.
_STORED = ("previous_response_id", "conversation", "prompt", "background")


class TextFormat(LenientBody):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None

    def as_response_format(self) -> PlainFormat | SchemaFormat:
        if self.type != "json_schema":
            return PlainFormat(type=self.type)
        schema = JsonSchema(schema=self.definition, strict=self.strict)
        return SchemaFormat(type=self.type, json_schema=schema)


class TextConfig(LenientBody):
    format: TextFormat | None = None


class ReasoningConfig(LenientBody):
    effort: str | None = Field(None, description="`none` turns thinking off.")


class ResponseBody(AgentBody):
    id_prefix = "resp_"

    input: str | Many[Item] = Field(default_factory=list)
    instructions: str | None = None
    tools: Many[AnyTool] | None = None
    tool_choice: AnyChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningConfig = ReasoningConfig()
    thinking_token_budget: TokenBudget | None = Field(
        None, description="The most tokens to spend on reasoning."
    )
    text: TextConfig = TextConfig()
    max_output_tokens: Count | None = Field(
        None,
        description="The most tokens to generate. It is lowered to what fits, and to the server's "
        "bound.",
    )
    top_logprobs: Literal[0] | None = Field(None, description="For logprobs, use chat completions.")
    metadata: dict[str, Any] | None = Field(None, description="The response repeats this.")
    previous_response_id: Any = Field(None, description="This is refused, since nothing is stored.")
    conversation: Any = Field(None, description="This is refused, since nothing is stored.")
    prompt: Any = Field(None, description="This is refused, since nothing is stored.")
    background: Any = Field(None, description="True is refused, since nothing is stored.")

    def as_conversation(self, history: History, toolbox: Toolbox) -> Conversation:
        for name in _STORED:
            if getattr(self, name):
                raise not_stored(f"{name} is set", name)
        toolbox.add(self.tools or [])
        if self.instructions:
            history.add("system", [text_part(self.instructions)])
        if isinstance(self.input, str):
            history.add("user", [text_part(self.input)])
        else:
            for index, item in enumerate(self.input):
                add_item(history, toolbox, item, f"input[{index}]")
        if not (messages := history.messages()):
            raise InvalidRequest("input has no message; it needs at least one.", "input")
        fields: dict[str, Any] = {}
        if toolbox.tools or self.tools is not None:
            fields["tools"] = toolbox.tools
        if self.tool_choice is not None:
            fields["tool_choice"] = toolbox.choice(self.tool_choice)
        if self.parallel_tool_calls is not None:
            fields["parallel_tool_calls"] = self.parallel_tool_calls
        return Conversation(messages=messages, **fields)

    def as_options(self) -> Options:
        translated = {
            "token_ceiling": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format and self.text.format.as_response_format(),
        }
        options = given_as(Options, self, **{k: v for k, v in translated.items() if v is not None})
        options.model_fields_set.discard("top_logprobs")
        return options

    def echo(self) -> dict[str, Any]:
        """Return the fields that a response repeats from its request."""
        tools = [_dumped(tool) for tool in self.tools or () if not isinstance(tool, Other)]
        choice = self.tool_choice or "auto"
        return {
            "instructions": self.instructions,
            "tools": tools,
            "tool_choice": choice if isinstance(choice, str) else _dumped(choice),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "max_output_tokens": self.max_output_tokens,
            "temperature": None if isinstance(self.temperature, list) else self.temperature,
            "top_p": self.top_p,
            "reasoning": {"effort": self.reasoning.effort},
            "text": {"format": _dumped(self.text.format) if self.text.format else {"type": "text"}},
            "metadata": self.metadata or {},
            "store": False,
            "truncation": "disabled",
        }


def _dumped(value: LenientBody) -> dict[str, Any]:
    return value.model_dump(exclude_none=True, by_alias=True)
