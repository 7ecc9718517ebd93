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
# A list whose validation stops at its first wrong item, so that a million of them make one error.
Many = Annotated[list[Item], Field(fail_fast=True)]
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
    """The sampling parameters. A request's values override the config's, and those the model's."""

    n: Count | None = Field(
        None, description="The server returns this many answers to each prompt."
    )
    temperature: Temperature | Many[Temperature] | None = Field(
        None,
        description="A temperature of 0 is greedy. A list has one value for each of the `n` "
        "answers.",
    )
    top_k: int | None = Field(
        None,
        ge=-1,
        lt=2**31,
        description="Sampling keeps this many of the likeliest tokens; 0 and -1 keep all.",
    )
    top_p: float | None = Field(
        None, ge=0, le=1, description="Sampling keeps this share of the probability, after `top_k`."
    )
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[str | int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, description="Each token id maps to the amount that is added to its logit."
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    max_tokens: int | None = Field(
        None,
        ge=0,
        lt=2**31,
        description="An answer has at most this many tokens. The default is all that fit, or 16 "
        "for completions.",
    )
    min_tokens: int | None = Field(None, ge=0, lt=2**31)
    stop: StopString | Many[StopString] | None = None
    stop_token_ids: Many[TokenId] | None = Field(
        None, description="Each of these tokens ends an answer, as EOS does."
    )
    stop_token_sequences: Many[Annotated[Many[TokenId], Field(min_length=1)]] | None = Field(
        None, description="Each of these runs of token ids ends an answer."
    )
    ignore_eos: bool | None = None
    use_beam_search: bool | None = None
    beam_width: Count | None = Field(
        None, description="Beam search keeps this many beams. The default is `n`."
    )
    length_penalty: float | None = Field(None, ge=-10, le=10)
    early_stopping: bool | Literal["never"] | None = None
    truncate_prompt_tokens: Count | Literal[-1] | None = Field(
        None, description="The prompt is cut to this many of its last tokens; -1 keeps what fits."
    )
    chat_template_kwargs: dict[str, Any] | None = None
    speculative: bool | None = Field(
        None, description="If false, the request uses no speculative decoding."
    )
    timeout: float | None = Field(
        None, gt=0, le=1e6, description="The request times out after this many seconds."
    )
    priority: Priority | None = Field(
        None, description="Among one tenant's requests, the lowest value goes first."
    )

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
"""The fields that `requests.allowed` governs. Clients may always send the others."""


class Defaults(Section, Parameters):
    """Values for the fields that a request leaves out. Each route takes the fields that it has."""

    logprobs: NonNegativeInt | None = Field(
        None, description="Chat and completions return this many alternatives for each token."
    )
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

    top_k: PositiveInt | None = Field(
        None,
        description="A request's `top_k` is at most this. 0, which keeps all tokens, is always "
        "allowed.",
    )
    n: PositiveInt = Field(128, description="One prompt gets at most this many answers.")
    beam_width: PositiveInt = Field(64, description="One beam search has at most this many beams.")
    logprobs: NonNegativeInt = Field(
        20, description="Each token has at most this many alternatives."
    )
    prompt_tokens: PositiveInt | None = Field(
        None, description="A prompt has at most this many tokens, after any truncation."
    )
    max_tokens: PositiveInt | None = Field(
        None, description="One answer has at most this many tokens."
    )


class RequestSettings(Section):
    """How one generating model reads its requests."""

    defaults: Defaults = Defaults()
    bounds: Bounds = Bounds()
    allowed: tuple[str, ...] | None = Field(
        None, description="Clients may set only these parameters. By default they may set all."
    )
    start_token_id: TokenId | None = Field(
        None,
        description="This token begins every prompt given as text, in place of the tokenizer's "
        "own.",
    )
    end_token_ids: tuple[TokenId, ...] | None = Field(
        None, description="These tokens replace the model's EOS tokens."
    )
    extra_stop_token_ids: tuple[TokenId, ...] = Field(
        (), description="These tokens end every answer, even under `ignore_eos`."
    )
    chat_template: FileName | None = Field(
        None, description="This Jinja file or text replaces the model's own chat template."
    )
    tool_format: ToolFormatName = Field(
        "auto",
        description="The model writes tool calls in this format. `auto` detects it from the chat "
        "template.",
    )
    parse_control_tokens: bool = Field(
        False,
        description="If true, text in a chat that spells a control token becomes that token, so "
        "a pasted file can open a system turn.",
    )
    prefix_caching: bool = Field(True, description="If false, no prompt reuses another's KV.")
    template_date: date | None = Field(
        None,
        description="The chat template prints this as today's date. The default is the real date.",
    )
    logprobs_mode: Literal[
        "raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"
    ] = Field(
        "raw_logprobs",
        description="An answer's logprobs hold [these values](training.md#logprobs). `processed` "
        "means after penalties, temperature and truncation.",
    )
    return_sampling_mask: bool = Field(
        False,
        description="If true, `/inference/v1/generate` lists the tokens that each token was "
        "[sampled from](training.md#the-sampling-mask).",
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

    body_bytes: PositiveInt = Field(
        32 * 2**20, description="A request's body has at most this many bytes, images included."
    )
    total_body_bytes: PositiveInt = Field(
        256 * 2**20,
        description="The bodies that a router is reading or preparing total at most this many "
        "bytes. One body always fits.",
    )
    body_timeout_s: float = Field(
        60, gt=0, description="A whole body must arrive within this many seconds."
    )
    json_depth: int = Field(
        64, ge=8, le=200, description="A body is nested at most this deep, schemas included."
    )
    json_values: PositiveInt = Field(2**21, description="A body has at most this many JSON values.")
    json_nodes: PositiveInt = Field(
        2**17, description="A body has at most this many objects, arrays and keys."
    )
    schema_bytes: PositiveInt = Field(
        2**18, description="The schemas that one grammar enforces total at most this many bytes."
    )
    schema_properties: PositiveInt = Field(
        5000, description="The schemas that one grammar enforces have at most this many properties."
    )
    schema_cpu_s: float = Field(
        10,
        gt=0,
        description="Checking one request's schemas, or validating one answer, may take this many "
        "seconds of CPU time.",
    )
    template_cpu_s: float = Field(
        10,
        gt=0,
        description="Rendering a chat template once may take this many seconds of CPU time.",
    )
    messages: PositiveInt = Field(4096, description="A chat has at most this many messages.")
    tools: PositiveInt = Field(512, description="A request offers at most this many tools.")
    stops: PositiveInt = Field(
        256, description="Each list of stops or bad words has at most this many entries."
    )
    stop_length: PositiveInt = Field(
        1024, description="One stop has at most this many characters or token ids."
    )
    inputs: PositiveInt = Field(
        2048,
        description="A request has at most this many prompts, texts to embed or documents to rank.",
    )
    choices: PositiveInt = Field(
        2048, description="A request's prompts times its `n` are at most this."
    )
    reply_tokens: PositiveInt = Field(
        2**22,
        description="A reply has at most this many tokens that are echoed or have logprobs. Each "
        "alternative counts as one.",
    )


class ResponseStoreSettings(Section):
    """The responses that `previous_response_id` and `item_reference` can name."""

    enabled: bool = Field(
        True, description="If false, no response is stored, whatever a request's `store` says."
    )
    memory_gb: float = Field(
        0.25, gt=0, description="Each router holds at most this many GiB of responses."
    )
    idle_s: float = Field(
        86400,
        gt=0,
        description="A response expires when no request has used it for this many seconds.",
    )


class ApiSettings(Section):
    """The settings of the HTTP layer that apply to all models."""

    access: AccessSettings = AccessSettings()
    limits: Limits = Limits()
    stored_responses: ResponseStoreSettings = ResponseStoreSettings()
    ignore_unknown_fields: bool = Field(
        False, description="If true, unknown request fields are ignored. By default they get a 400."
    )
    cors_origins: tuple[str, ...] = Field(
        (),
        description="Web pages from these origins may call the server, besides local ones. `*` "
        "allows all.",
    )

    @field_validator("cors_origins")
    @classmethod
    def _are_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        """Check each origin, and spell it as browsers do: in lower case, with no final slash."""
        for origin in origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/\s*]+/?", origin):
                raise ValueError(
                    f"{origin!r} is not `*` or an origin like https://example.com:8443"
                )
        return tuple(origin.lower().removesuffix("/") for origin in origins)
