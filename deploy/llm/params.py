"""What the methods of `LLM` take. The front end checks the values, as it does a request's."""

from dataclasses import dataclass
from typing import Any, NotRequired, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, Json, model_validator


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt


class _Params(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    def clone(self) -> Self:
        return self.model_copy(deep=True)


class StructuredOutputsParams(_Params):
    json_schema: dict[str, Any] | Json[dict[str, Any]] | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # in Lark or GBNF

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = (self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar)
        if forms.count(None) != len(forms) - 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class SamplingParams(_Params):
    """But for `max_tokens`, a field that is not given takes the model's default, as over HTTP."""

    n: int = 1
    temperature: float | list[float] = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16  # None is all that fit
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    stop_token_sequences: list[list[int]] | None = None
    ignore_eos: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    prediction: str | None = None
    speculative: bool = True
    logprobs: int | None = Field(None, ge=-1)  # alternatives; -1 is the whole vocabulary
    prompt_logprobs: int | None = Field(None, ge=-1)
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # no effect on a fast tokenizer
    include_stop_str_in_output: bool = False


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # no effect: beams rank the model's own log-probabilities
    length_penalty: float = 1.0


class PoolingParams(_Params):
    dimensions: int | None = Field(None, ge=1)
    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None  # of an embedding model's prompts
    instruction: str | None = None  # for a language model that reranks


@dataclass(frozen=True)
class LoRARequest:
    """Adapters are told apart by their files' content, so the number may be anything."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str = ""  # a PEFT folder; without one, the name is a key of `lora.adapters`
