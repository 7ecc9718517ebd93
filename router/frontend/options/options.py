"""The generation options that a caller can give, and what is known of the caller."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, Json, model_validator

from ....configs.api import (
    Count,
    Limits,
    Many,
    Parameters,
    StopString,
    TokenBudget,
    TokenId,
)
from ....configs.images import ProcessorOptions
from ....workers.common.protocol.requests import Tenant
from .unsupported import Unsupported
from .validation import Strict


class JsonSchema(Strict):
    """The JSON schema that an answer must follow."""

    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="Refuses a schema that cannot be enforced whole.")


class PlainFormat(Strict):
    """A `response_format` of any text, or of any JSON object."""

    type: Literal["text", "json_object"]


class PromisedSchema(JsonSchema):
    """A schema whose finished answer is validated against the keywords that a grammar omits."""


class SchemaFormat(Strict):
    """A `response_format` that has a JSON schema."""

    type: Literal["json_schema"]
    json_schema: JsonSchema


class TaggedStructure(Strict):
    """JSON that follows a schema, between two fixed texts."""

    begin: str
    definition: dict[str, Any] | None = Field(None, alias="schema")
    end: str


class StructuralTags(Strict):
    """A `response_format` of free text, in which each trigger must go on as a structure."""

    type: Literal["structural_tag"] = "structural_tag"
    format: Annotated[Any, Unsupported("give the tags as structures and triggers")] = None
    structures: Many[TaggedStructure] = Field(min_length=1, max_length=1024)
    triggers: Many[Annotated[str, Field(min_length=1)]] = Field(min_length=1, max_length=16)

    @model_validator(mode="after")
    def _triggers_match(self) -> Self:
        begins = [each.begin for each in self.structures]
        if not all(begin.startswith(tuple(self.triggers)) for begin in begins):
            raise ValueError("In a structural_tag, each begin must start with one of the triggers.")
        if not all(any(begin.startswith(each) for begin in begins) for each in self.triggers):
            raise ValueError("In a structural_tag, each of the triggers must start some begin.")
        return self


class RepetitionDetection(Strict):
    """Ends an answer once a pattern of tokens has come `min_count` times in a row."""

    max_pattern_size: int = Field(0, ge=0, le=256, description="In tokens; 0 turns this off.")
    min_pattern_size: int = Field(0, ge=0)
    min_count: int = Field(0, ge=0, lt=2**31)

    @model_validator(mode="after")
    def _can_detect(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("repetition_detection's min_pattern_size is above max_pattern_size.")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("repetition_detection needs a min_count of at least 2.")
        return self


class StreamOptions(Strict):
    """What a stream reports besides the answer."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = Field(None, description="Usage in every chunk.")
    include_obfuscation: bool | None = Field(None, description="Has no effect.")


def _with_schema_nested(form: Any) -> Any:
    """Accepts a schema beside the `type`, where llama.cpp and the Responses API put it."""
    match form:
        case {"type": "json_object" | "json_schema", "schema": schema, **rest}:
            if "json_schema" not in rest:
                return {"type": "json_schema", "json_schema": rest | {"schema": schema}}
    return form


ResponseFormat = Annotated[
    PlainFormat | SchemaFormat | StructuralTags,
    Field(discriminator="type"),
    BeforeValidator(_with_schema_nested),
]


class Language(Strict):
    """The texts that an answer may be, where that is not JSON."""

    regex: str | None = None
    choice: Many[str] | None = Field(None, min_length=1)
    grammar: str | None = None  # in Lark or GBNF


AnswerFormat = JsonSchema | Language | StructuralTags
Verbosity = Literal["low", "medium", "high"]
JsonText = dict[str, Any] | Json[dict[str, Any]]
_FIXED_WHITESPACE = Unsupported("to choose the whitespace, give a regex or a grammar")


class StructuredOutputs(Language):
    """vLLM's `structured_outputs`: a JSON schema, a regex, choices, a grammar or tags."""

    json_schema: JsonText | None = Field(None, alias="json")
    json_object: bool | None = None
    disable_any_whitespace: Annotated[Any, _FIXED_WHITESPACE] = None
    whitespace_pattern: Annotated[Any, _FIXED_WHITESPACE] = None
    disable_additional_properties: Annotated[
        Any, Unsupported("set additionalProperties to false in the schema")
    ] = None
    structural_tag: StructuralTags | Json[StructuralTags] | None = None

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = [self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar]
        if sum(form is not None for form in (*forms, self.structural_tag)) != 1:
            raise ValueError(
                "structured_outputs needs exactly one of json, json_object, regex, choice, "
                "grammar and structural_tag."
            )
        return self

    def as_options(self) -> dict[str, Any]:
        """Returns the equivalent fields of `Options`, where JSON is a `response_format`."""
        if self.structural_tag:
            return {"structured_outputs": None, "response_format": self.structural_tag}
        if self.json_schema is None and not self.json_object:
            return {"structured_outputs": self}
        schema = PromisedSchema.model_validate({"schema": self.json_schema})
        form = SchemaFormat(type="json_schema", json_schema=schema)
        return {"structured_outputs": None, "response_format": form}


class TextOptions(Strict):
    """The options of chat and completions for which the config gives no defaults."""

    add_special_tokens: bool | None = Field(None, description="By default only to plain text.")
    allowed_token_ids: Many[TokenId] | None = Field(None, min_length=1)
    bad_words: Many[StopString] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    logprob_token_ids: Many[TokenId] | None = Field(
        None, max_length=128, description="These tokens are reported in place of the likeliest."
    )
    repetition_detection: RepetitionDetection | None = None
    prompt_logprobs: int | None = Field(None, ge=0, description="Alternatives for each token.")
    return_tokens_as_token_ids: bool | None = None
    truncation_side: Literal["left", "right"] | None = Field(
        None, description="`truncate_prompt_tokens` cuts this side. By default, the left."
    )


class Options(TextOptions, Parameters):
    """The generation options of one API call, whichever API it came through.

    A field that is left unset gets the model's default. One that is set to None gets no default.
    """

    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    echo: bool | None = None  # reports the prompt too: its text, and its logprobs if asked
    response_format: ResponseFormat | None = None
    structured_outputs: Language | None = None  # overrides `response_format`
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None  # wins over `reasoning_effort`
    thinking_token_budget: TokenBudget | None = None
    token_ceiling: Count | None = None  # a `max_tokens` that shrinks to fit
    shorten_to_context: bool = False  # the answer ends at the context's end, as in vLLM's `LLM`
    drop_oldest_turns: bool = False  # a chat that is too long is shortened, instead of refused
    keep_reasoning: bool = False  # the template is asked to show the reasoning of earlier turns
    verbosity: Verbosity | None = None
    mm_processor_kwargs: ProcessorOptions | None = None
    prediction: str | None = None
    cache_salt: str | None = None
    # Only the API layer reads these two. They are here because the config gives them defaults.
    return_token_ids: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def answer_format(self) -> AnswerFormat | None:
        """The JSON schema or language that the answer must follow, if any."""
        if self.structured_outputs is not None:
            return self.structured_outputs
        form = self.response_format
        if form is None or form.type == "text":
            return None
        if isinstance(form, StructuralTags):
            return form
        return form.json_schema if isinstance(form, SchemaFormat) else JsonSchema()

    @property
    def truncates(self) -> bool:
        """Whether top-k, top-p or min-p is on. If not, a sampling mask would list every token."""
        cuts = (self.top_k or 0) > 0 or self.top_p not in (None, 1) or bool(self.min_p)
        return cuts and not self.use_beam_search

    @property
    def template_variables(self) -> dict[str, Any]:
        """The chat template's variables. Once resolved, they include the reasoning effort."""
        return self.chat_template_kwargs or {}


@dataclass(frozen=True, slots=True)
class Caller:
    """What the API layer knows of one call, besides its content."""

    id: str = field(default_factory=lambda: secrets.token_hex(16))  # unique
    limits: Limits = field(default_factory=Limits)
    tenant: Tenant = field(default_factory=Tenant)
    salt: bytes = b""  # a digest; only callers with equal ones share cache
    arrival: float = field(default_factory=time.monotonic)  # from which `timeout` counts
    names: Mapping[str, str] = field(default_factory=dict)  # the API's names for options
    shown_id: str = ""  # the id that the client chose, if any, which replies show instead
    reports_details: bool = False  # whether its logprobs come with ranks and any sampling masks
