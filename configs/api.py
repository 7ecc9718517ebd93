"""Settings of the HTTP layer: for the whole server, and for each generating model."""

import re
from datetime import date
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from .access import AccessSettings
from .base import FileName, Section

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # a million wrong items make one error
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
TokenBudget = Annotated[int, Field(ge=0, lt=2**31)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Temperature = Annotated[float, Field(ge=0, le=100)]
StopString = Annotated[str, Field(min_length=1)]
ToolFormatName = Literal[
    "auto",
    "harmony",
    "gemma4",
    "kimi_k3",
    "kimi_k2",
    "deepseek_v32",
    "deepseek_v4",
    "deepseek_v41",
    "deepseek_v3",
    "deepseek_v31",
    "minimax_m2",
    "glm47",
    "glm45",
    "qwen3_coder",
    "hermes",
    "mistral_with_ids",
    "mistral",
    "mistral_nemo",
    "lfm2",
    "llama4",
    "llama3",
    "granite3",
    "phi4_mini",
]


class Parameters(BaseModel):
    """How to generate. A request overrides the config's defaults, which override the model's."""

    n: Count | None = Field(None, description="How many answers to return.")
    temperature: Temperature | Many[Temperature] | None = Field(
        None, description="0 is greedy. A list has one value for each of the `n` answers."
    )
    top_k: int | None = Field(None, ge=-1, lt=2**31, description="0 and -1 keep all tokens.")
    top_p: float | None = Field(None, ge=0, le=1, description="Applied after `top_k`.")
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[str | int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, description="Token id to the amount added to its logit."
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    max_tokens: int | None = Field(
        None, ge=0, lt=2**31, description="By default all that fit, or 16 for completions."
    )
    min_tokens: int | None = Field(None, ge=0, lt=2**31)
    stop: StopString | Many[StopString] | None = None
    stop_token_ids: Many[TokenId] | None = Field(None, description="Each ends an answer, as EOS.")
    stop_token_sequences: Many[Annotated[Many[TokenId], Field(min_length=1)]] | None = Field(
        None, description="Runs of token ids that end an answer."
    )
    ignore_eos: bool | None = None
    use_beam_search: bool | None = None
    beam_width: Count | None = Field(None, description="By default `n`.")
    length_penalty: float | None = Field(None, ge=-10, le=10)
    early_stopping: bool | Literal["never"] | None = None
    truncate_prompt_tokens: Count | Literal[-1] | None = Field(
        None, description="Keep this many of the prompt's last tokens; -1 keeps what fits."
    )
    chat_template_kwargs: dict[str, Any] | None = None
    speculative: bool | None = Field(None, description="False turns drafts off.")
    timeout: float | None = Field(None, gt=0, le=1e6, description="In seconds.")
    priority: Priority | None = Field(None, description="Of a tenant's requests, lowest first.")

    @field_validator("stop_token_sequences", mode="before")
    @classmethod
    def _holds_no_bare_number(cls, sequences: Any) -> Any:
        items = sequences if isinstance(sequences, list) else [sequences]
        if any(isinstance(item, int) for item in items):
            raise ValueError(
                "stop_token_sequences holds a bare number, but it is a list of lists of token "
                "ids; for single tokens use stop_token_ids."
            )
        return sequences


SETTABLE = (
    *Parameters.model_fields,
    "add_special_tokens",
    "allowed_token_ids",
    "bad_words",
    "cache_salt",
    "echo",
    "include_stop_str_in_output",
    "logprobs",
    "prediction",
    "reasoning_effort",
    "response_format",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "skip_special_tokens",
    "thinking_token_budget",
    "tools",
)
"""What an allow-list governs. Clients may always send the other fields."""


class Defaults(Section, Parameters):
    """What a request gets where it says nothing. Each route takes the fields that it has."""

    logprobs: NonNegativeInt | None = Field(None, description="Alternatives, on both routes.")
    echo: bool | None = None
    return_token_ids: bool | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: TokenBudget | None = None
    tool_choice: Literal["auto", "none", "required"] | None = None
    parallel_tool_calls: bool | None = None
    # The router checks these when it starts, as it would a request's.
    tools: list[dict[str, Any]] | None = None
    response_format: dict[str, Any] | None = None
    stream_options: dict[str, Any] | None = None


class Bounds(Section):
    """The most that a request may ask for, inclusive."""

    top_k: PositiveInt | None = Field(None, description="0, which keeps all, is always allowed.")
    n: PositiveInt = Field(128, description="Answers to one prompt.")
    beam_width: PositiveInt = Field(64, description="Beams of one search.")
    logprobs: NonNegativeInt = Field(20, description="Alternatives for each token.")
    prompt_tokens: PositiveInt | None = Field(None, description="After any truncation.")
    max_tokens: PositiveInt | None = Field(None, description="Decode steps of one answer.")


class RequestSettings(Section):
    """How one generating model reads its requests."""

    defaults: Defaults = Defaults()
    bounds: Bounds = Bounds()
    allowed: tuple[str, ...] | None = Field(
        None, description="The parameters that clients may set. By default, all."
    )
    start_token_id: TokenId | None = Field(
        None, description="Begins every prompt given as text, in place of the tokenizer's own."
    )
    end_token_ids: tuple[TokenId, ...] | None = Field(
        None, description="In place of the model's EOS tokens."
    )
    extra_stop_token_ids: tuple[TokenId, ...] = Field(
        (), description="End every answer, even under `ignore_eos`."
    )
    chat_template: FileName | None = Field(
        None, description="A Jinja file or text, in place of the model's own template."
    )
    tool_format: ToolFormatName = Field(
        "auto", description="How the model writes tool calls. `auto` reads the chat template."
    )
    parse_control_tokens: bool = Field(
        False,
        description="If true, text in a chat that spells a control token becomes that token, so "
        "a pasted file can open a system turn.",
    )
    prefix_caching: bool = Field(True, description="If false, no prompt reuses another's KV.")
    template_date: date | None = Field(
        None, description="What a chat template prints as today's date. By default, the real one."
    )

    @field_validator("allowed")
    @classmethod
    def _names_parameters(cls, allowed: tuple[str, ...] | None) -> tuple[str, ...] | None:
        for name in allowed or ():
            if name not in SETTABLE:
                raise ValueError(f"{name!r} is not one of {', '.join(sorted(SETTABLE))}")
        return allowed

    @model_validator(mode="after")
    def _defaults_can_work(self) -> Self:
        for name in ("top_k", "n", "beam_width", "max_tokens", "logprobs"):
            value, bound = getattr(self.defaults, name), getattr(self.bounds, name)
            if value is not None and bound is not None and value > bound:
                raise ValueError(f"defaults.{name} is {value}, above bounds.{name}, {bound}")
        temperature, n = self.defaults.temperature, self.defaults.n or 1
        if isinstance(temperature, list) and len(temperature) != n:
            raise ValueError(f"defaults.temperature has {len(temperature)} values, but n is {n}")
        return self


class Limits(Section):
    """The largest request that the server will read, inclusive."""

    body_bytes: PositiveInt = Field(32 * 2**20, description="Images included.")
    total_body_bytes: PositiveInt = Field(
        256 * 2**20, description="Of all that a router is reading or preparing. One always fits."
    )
    body_timeout_s: float = Field(60, gt=0, description="For a whole body to arrive.")
    json_depth: int = Field(64, ge=8, le=200, description="Of a body, schemas included.")
    json_values: PositiveInt = Field(2**21, description="In one body.")
    json_nodes: PositiveInt = Field(2**17, description="Objects, arrays and keys in one body.")
    schema_bytes: PositiveInt = Field(2**18, description="Of all that one grammar enforces.")
    schema_properties: PositiveInt = Field(5000, description="Counted as `schema_bytes` is.")
    schema_cpu_s: float = Field(
        10, gt=0, description="To check all of one request's schemas, and to validate each answer."
    )
    template_cpu_s: float = Field(10, gt=0, description="To render a chat's template once.")
    messages: PositiveInt = Field(4096, description="In one chat.")
    tools: PositiveInt = Field(512, description="Offered in one request.")
    stops: PositiveInt = Field(256, description="Entries in each list of stops or bad words.")
    stop_length: PositiveInt = Field(1024, description="Characters or token ids in one stop.")
    inputs: PositiveInt = Field(2048, description="Prompts, texts to embed or documents to rank.")
    choices: PositiveInt = Field(2048, description="Prompts times `n`.")
    reply_tokens: PositiveInt = Field(
        2**22, description="Echoed or with logprobs, in one reply. Each alternative counts."
    )


class ApiSettings(Section):
    access: AccessSettings = AccessSettings()
    limits: Limits = Limits()
    ignore_unknown_fields: bool = Field(False, description="By default they get a 400.")
    cors_origins: tuple[str, ...] = Field(
        (), description="Web pages that may call the server, besides local ones. `*` is all."
    )

    @field_validator("cors_origins")
    @classmethod
    def _are_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        """As browsers send them: in lower case, and with no slash at the end."""
        for origin in origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/\s*]+/?", origin):
                raise ValueError(
                    f"{origin!r} is not `*` or an origin like https://example.com:8443"
                )
        return tuple(origin.lower().removesuffix("/") for origin in origins)
