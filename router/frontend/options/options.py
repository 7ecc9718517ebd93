"""How to generate: what a caller asks for, under a deployment's defaults, bounds and allow-list."""

import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, Json, model_validator

from ....configs.api import (
    SETTABLE,
    Count,
    Limits,
    Many,
    Parameters,
    RequestSettings,
    StopString,
    TokenBudget,
    TokenId,
)
from ....workers.common.protocol.errors import InvalidRequest
from ....workers.common.protocol.requests import Tenant
from ..conversation import Conversation
from .validation import Shape, Strict, check_bound, validated

_OF_MODEL = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_BOUNDED = ("top_k", "n", "beam_width", "max_tokens", "top_logprobs", "prompt_logprobs")
# Where one key of the config governs two options.
_IN_CONFIG = {
    "top_logprobs": "logprobs",
    "prompt_logprobs": "logprobs",
    "structured_outputs": "response_format",
    "enable_thinking": "reasoning_effort",
    "token_ceiling": "max_tokens",
}
_COMPLETION_TOKENS = 16  # as at OpenAI


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="Refuses a schema that cannot be enforced whole.")


class PlainFormat(Strict):
    type: Literal["text", "json_object"]


class PromisedSchema(JsonSchema):
    """The finished answer is validated against the keywords that a grammar cannot enforce."""


class SchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = Field(None, description="Usage in every chunk.")
    include_obfuscation: bool | None = Field(None, description="Has no effect.")


def _with_schema_nested(form: Any) -> Any:
    """llama.cpp and the Responses API put the schema beside the type."""
    match form:
        case {"type": "json_object" | "json_schema", "schema": schema, **rest}:
            if "json_schema" not in rest:
                return {"type": "json_schema", "json_schema": rest | {"schema": schema}}
    return form


ResponseFormat = Annotated[
    PlainFormat | SchemaFormat, Field(discriminator="type"), BeforeValidator(_with_schema_nested)
]


class Language(Strict):
    """The texts that an answer may be, where that is not JSON."""

    regex: str | None = None
    choice: Many[str] | None = Field(None, min_length=1)
    grammar: str | None = None  # in Lark or GBNF


AnswerFormat = JsonSchema | Language
JsonText = dict[str, Any] | Json[dict[str, Any]]


class StructuredOutputs(Language):
    """vLLM's form of both."""

    json_schema: JsonText | None = Field(None, alias="json")
    json_object: bool | None = None

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = [self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar]
        if forms.count(None) != len(forms) - 1:
            raise ValueError(
                "structured_outputs needs exactly one of json, json_object, regex, choice and "
                "grammar."
            )
        return self

    def as_options(self) -> dict[str, Any]:
        if self.json_schema is None and not self.json_object:
            return {"structured_outputs": self}
        schema = PromisedSchema.model_validate({"schema": self.json_schema})
        form = SchemaFormat(type="json_schema", json_schema=schema)
        return {"structured_outputs": None, "response_format": form}


class TextOptions(Strict):
    """Those of chat and completions that the config gives no defaults."""

    add_special_tokens: bool | None = Field(None, description="By default only to plain text.")
    allowed_token_ids: Many[TokenId] | None = Field(None, min_length=1)
    bad_words: Many[StopString] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = Field(None, ge=0, description="Alternatives for each token.")
    return_tokens_as_token_ids: bool | None = None


class Options(TextOptions, Parameters):
    """A field that is left unset gets the model's default. One set to None gets no default."""

    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    echo: bool | None = None  # reports the prompt too: its text, and its logprobs if asked
    response_format: ResponseFormat | None = None
    structured_outputs: Language | None = None  # overrides `response_format`
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None  # wins over `reasoning_effort`
    thinking_token_budget: TokenBudget | None = None
    token_ceiling: Count | None = None  # a `max_tokens` that shrinks to fit
    prediction: str | None = None
    cache_salt: str | None = None
    # These two are for the views. They are here because the config gives them defaults.
    return_token_ids: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def answer_format(self) -> AnswerFormat | None:
        if self.structured_outputs is not None:
            return self.structured_outputs
        form = self.response_format
        if form is None or form.type == "text":
            return None
        return form.json_schema if isinstance(form, SchemaFormat) else JsonSchema()

    @property
    def template_variables(self) -> dict[str, Any]:
        """Once `OptionRules` has resolved them, they include the effort."""
        return self.chat_template_kwargs or {}


@dataclass(frozen=True, slots=True)
class Caller:
    """What a view knows of one request, besides its content."""

    id: str = field(default_factory=lambda: secrets.token_hex(16))  # unique
    limits: Limits = field(default_factory=Limits)
    tenant: Tenant = field(default_factory=Tenant)
    salt: bytes = b""  # a digest; only callers with equal ones share cache
    arrival: float = field(default_factory=time.monotonic)  # from which `timeout` counts
    names: Mapping[str, str] = field(default_factory=dict)  # its own for options, in errors
    shown_id: str = ""  # in place of `id`, if the client chose one


class OptionRules:
    """A request's values override the config's, which override the model's own.

    Raises `InvalidRequest` for a configured default that no request could give.
    """

    def __init__(self, settings: RequestSettings, generation_config: Any, greedy: bool) -> None:
        self._settings = settings
        values = settings.defaults.model_dump(exclude_none=True)
        # As variables, it gives way to a client's own effort and variables.
        effort = _effort_variables(values.pop("reasoning_effort", None))
        self._variables = effort | values.pop("chat_template_kwargs", {})
        if "logprobs" in values:
            values |= {"logprobs": True, "top_logprobs": values["logprobs"]}
        own = _of_model(generation_config)
        if greedy:
            _check_greedy(settings.defaults.temperature)
            own["temperature"] = 0.0
        self._conversation = _as_fields(Conversation, values, messages=[{"role": "user"}])
        configured = own | _as_fields(Options, values)
        self._chat = {name: value for name, value in configured.items() if name != "echo"}
        self._completion = {"max_tokens": _COMPLETION_TOKENS} | configured

    def for_chat(
        self, conversation: Conversation, options: Options, caller: Caller
    ) -> tuple[Conversation, Options]:
        self.check_allowed(conversation.model_fields_set | options.model_fields_set, caller)
        filled = _filled(conversation, self._conversation)
        if not filled.tools:
            filled.tool_choice = conversation.tool_choice
        options = self._resolved(options, self._chat, caller)
        effort = _effort_variables(options.reasoning_effort)
        if options.enable_thinking is not None:
            effort["enable_thinking"] = options.enable_thinking
        variables = self._variables | effort | (options.chat_template_kwargs or {})
        options.chat_template_kwargs = variables
        return filled, options

    def for_completion(self, options: Options, caller: Caller) -> Options:
        self.check_allowed(options.model_fields_set, caller)
        return self._resolved(options, self._completion, caller)

    def _resolved(self, given: Options, defaults: dict[str, Any], caller: Caller) -> Options:
        if given.beam_width is not None and given.use_beam_search is None:
            defaults = defaults | {"use_beam_search": True}
        options = _filled(given, defaults)
        if given.top_logprobs and not options.logprobs:
            raise InvalidRequest(
                f"top_logprobs is {given.top_logprobs}, which needs logprobs true.", "top_logprobs"
            )
        for name in _BOUNDED:
            if (value := getattr(given, name)) is not None:
                bound = getattr(self._settings.bounds, _IN_CONFIG.get(name, name))
                check_bound(caller.names.get(name, name), value, bound)
        return options

    def check_allowed(self, given: Collection[str], caller: Caller) -> None:
        if (allowed := self._settings.allowed) is None:
            return
        for name, key in sorted((caller.names.get(n, n), _IN_CONFIG.get(n, n)) for n in given):
            if key in SETTABLE and key not in allowed:
                listed = ", ".join(allowed) or "none"
                raise InvalidRequest(
                    f"{name} may not be set on this server. Allowed: {listed}.", name
                )


def _filled(given: Shape, defaults: dict[str, Any]) -> Shape:
    """A copy, whose `model_fields_set` still tells what the caller itself gave."""
    named = given.model_fields_set
    filled = given.model_copy(update={k: v for k, v in defaults.items() if k not in named})
    filled.model_fields_set.intersection_update(named)
    return filled


def _of_model(config: Any) -> dict[str, Any]:
    defaults = {name: getattr(config, name) for name in _OF_MODEL}
    defaults["max_tokens"] = config.max_new_tokens
    if config.do_sample is False:
        defaults["temperature"] = 0.0
    return {name: value for name, value in defaults.items() if value is not None}


def _check_greedy(temperature: float | list[float] | None) -> None:
    if any(temperature) if isinstance(temperature, list) else temperature:
        raise InvalidRequest(
            f"temperature is {temperature}, but speculation.strategy is greedy, which "
            "accepts only 0."
        )


def _as_fields(shape: type[Strict], values: dict[str, Any], **stand_ins: Any) -> dict[str, Any]:
    fields = {name: value for name, value in values.items() if name in shape.model_fields}
    checked = validated(shape, fields | stand_ins)
    return {name: getattr(checked, name) for name in fields}


def _effort_variables(effort: str | None) -> dict[str, Any]:
    return (
        {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    )
