"""The parameters that the methods of `LLM` take. The front end checks their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field

from ...router.frontend.options import unsupported
from ...router.frontend.options.options import RepetitionDetection, StructuredOutputs
from ...workers.common.protocol.encoding import PoolingTask


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt
Prompts = PromptType | Sequence[PromptType]


class ChatOptions(TypedDict, total=False):
    """The keywords of `LLM.chat` and `LLM.enqueue_chat`."""

    tools: list[dict[str, Any]] | None
    add_generation_prompt: bool  # by default true, unless the final message is continued
    continue_final_message: bool
    chat_template: str | None  # a Jinja template's text, in place of the model's
    chat_template_kwargs: dict[str, Any] | None
    chat_template_content_format: str  # no effect: a template is given the form that it takes
    priority: int | Sequence[int] | None
    tokenization_kwargs: dict[str, Any] | None
    mm_processor_kwargs: dict[str, Any] | None


class _Params(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    def clone(self) -> Self:
        return self.model_copy(deep=True)


class StructuredOutputsParams(StructuredOutputs):
    model_config = ConfigDict(strict=False)


class SamplingParams(_Params):
    """How to sample. As over HTTP, a field that is not given takes the model's default, except for
    `max_tokens`.
    """

    n: int = 1
    temperature: float | list[float] = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    seed: int | None = None
    max_tokens: int | None = 16  # None is all that fit
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    stop_token_sequences: list[list[int]] | None = None
    repetition_detection: RepetitionDetection | None = None
    ignore_eos: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    prediction: str | None = None
    thinking_token_budget: int | None = None
    speculative: bool = True
    logprobs: int | None = Field(None, ge=-1)  # alternatives; -1 is the whole vocabulary
    prompt_logprobs: int | None = Field(None, ge=-1)
    logprob_token_ids: list[int] | None = None  # these are reported in place of the likeliest
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # no effect on a fast tokenizer
    include_stop_str_in_output: bool = False
    # These tune vLLM's speed, and have no effect.
    flat_logprobs: bool = False
    skip_clone: bool = False
    skip_reading_prefix_cache: bool | None = None
    stream_interval: int | None = None
    extra_args: Annotated[Any, unsupported.NO_PLUGINS] = None
    routed_experts_prompt_start: Annotated[Any, unsupported.NO_ROUTED_EXPERTS] = None
    watermarking: Annotated[Any, unsupported.NO_WATERMARK] = None


@dataclass
class BeamSearchParams:
    """How `LLM.beam_search` searches."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # no effect: beams rank the model's own log-probabilities
    length_penalty: float = 1.0


class PoolingParams(_Params):
    """How an encoder treats the inputs of `LLM.embed`, `classify`, `encode` and `score`."""

    task: PoolingTask | None = None
    use_activation: bool | None = None  # if false, logits and vectors are left as they are
    add_special_tokens: bool = True
    truncation_side: Literal["left", "right"] | None = None
    dimensions: int | None = Field(None, ge=1)
    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None  # selects one of an embedding model's prompts
    instruction: str | None = None  # for a language model that reranks


@dataclass(frozen=True)
class LoRARequest:
    """Selects a LoRA adapter.

    Adapters are told apart by their files' content, so `lora_int_id` may be anything.
    """

    lora_name: str
    lora_int_id: int = 0
    lora_path: str = ""  # a PEFT folder; without one, the name is a key of `lora.adapters`
