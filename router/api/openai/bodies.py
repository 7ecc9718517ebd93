"""The fields that chat and completions share, and their translation to front-end options."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ....configs.api import Count, Many, TokenBudget
from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.conversation import TextPart, text_of
from ...frontend.options import unsupported
from ...frontend.options.options import (
    JsonText,
    Options,
    ResponseFormat,
    StreamOptions,
    StructuredOutputs,
    TextOptions,
)
from ...frontend.options.unsupported import Unsupported
from ...frontend.options.validation import Strict
from ..generating import Body, given_as

Bookkeeping = Annotated[Any, Field(description="This field is accepted, and has no effect.")]

_GUIDED = ("json", "regex", "choice", "grammar")
_NO_CONNECTORS = Unsupported("the router itself moves KV between workers")
_NO_RENDERING = "it is for vLLM's render routes; use /tokenize"


class VllmFields(TextOptions):
    """The request fields that vLLM adds to OpenAI's."""

    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonText | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = Field(None, min_length=1)
    guided_grammar: str | None = None
    guided_decoding_backend: Bookkeeping = None
    spaces_between_special_tokens: Bookkeeping = None
    session_id: Bookkeeping = None
    stream_interval: Bookkeeping = None
    routed_experts_prompt_start: Annotated[Any, unsupported.NO_ROUTED_EXPERTS] = None
    watermarking: Annotated[Any, unsupported.NO_WATERMARK] = None
    vllm_xargs: Annotated[Any, unsupported.NO_PLUGINS] = None
    kv_transfer_params: Annotated[Any, _NO_CONNECTORS] = None
    ec_transfer_params: Annotated[Any, _NO_CONNECTORS] = None
    return_token_offsets: Annotated[Any, Unsupported(_NO_RENDERING)] = None
    return_mm_kwargs: Annotated[Any, Unsupported(_NO_RENDERING)] = None
    mm_payload: Annotated[Any, Unsupported(_NO_RENDERING, default="tensors")] = None

    def constraint(self) -> dict[str, Any]:
        """Return the structured-output constraint, if there is one, as fields of `Options`."""
        given = {
            f"guided_{form}": StructuredOutputs.model_validate({form: value})
            for form in _GUIDED
            if (value := getattr(self, f"guided_{form}")) is not None
        }
        if self.structured_outputs:
            given["structured_outputs"] = self.structured_outputs
        if len(given) > 1:
            first, second, *_ = given
            raise InvalidRequest(f"{first} and {second} are both set; give only one.", second)
        return next(iter(given.values())).as_options() if given else {}


class Prediction(Strict):
    type: Literal["content"]
    content: str | Many[TextPart]


class GenerationBody(Body, VllmFields):
    """The base of the chat and completions bodies."""

    max_tokens: int | None = Field(
        None,
        ge=-1,
        lt=2**31,
        description="The most tokens to generate. -1 means all that fit, which is the default "
        "except in completions, where it is 16.",
    )
    max_completion_tokens: Count | Literal[-1] | None = Field(
        None, description="This overrides `max_tokens`."
    )
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    thinking_token_budget: TokenBudget | None = Field(
        None, description="The most tokens to spend on reasoning."
    )
    return_token_ids: bool | None = None
    user: Bookkeeping = None
    metadata: Bookkeeping = None
    store: Bookkeeping = None
    service_tier: Bookkeeping = None
    safety_identifier: Bookkeeping = None
    prompt_cache_key: Bookkeeping = None
    prompt_cache_options: Bookkeeping = None
    prompt_cache_retention: Bookkeeping = None

    @field_validator("stop", mode="before")
    @classmethod
    def _empty_stop_is_none(cls, stop: Any) -> Any:
        return None if stop == "" else stop

    def as_options(self, **translated: Any) -> Options:
        """Return the front end's options. `translated` holds any that a subclass has renamed."""
        max_tokens = self.max_completion_tokens or self.max_tokens
        if max_tokens is not None:
            translated["max_tokens"] = None if max_tokens == -1 else max_tokens
        if self.prediction is not None:
            translated["prediction"] = text_of(self.prediction.content, separator="")
        return given_as(Options, self, **translated | self.constraint())

    def option_names(self) -> dict[str, str]:
        return {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}
