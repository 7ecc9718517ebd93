"""The bodies of generation requests."""

import secrets
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator

from ...configs.api import Count, Many, Parameters
from .body import Body

IMAGE_MARK = secrets.token_hex(16)  # stands for an image in a text, where no client can type it


class Echoed(Body):
    """Clients send back what they and other servers added to these, so that is passed over."""

    model_config = ConfigDict(extra="ignore")


class TextPart(Echoed):
    type: Literal["text"]
    text: str


class RefusalPart(Echoed):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(Echoed):
    url: str = Field(description="A data URL, or one on a host in `images.allowed_hosts`.")
    detail: Literal["auto", "low", "high", "original"] | None = Field(
        None, description="`low` shows the model one tile."
    )


class ImagePart(Echoed):
    type: Literal["image_url"]
    image_url: ImageUrl
    text: ClassVar[str] = IMAGE_MARK

    @field_validator("image_url", mode="before")
    @classmethod
    def _may_be_bare(cls, image_url: Any) -> Any:
        return {"url": image_url} if isinstance(image_url, str) else image_url


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class PastFunction(Echoed):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Echoed):
    id: str | None = None
    function: PastFunction


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[PastCall] | None = None
    tool_call_id: str | None = None


class Function(Echoed):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Echoed):
    type: Literal["function"]
    function: Function


class FunctionName(Echoed):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="A schema is always enforced.")


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class Prediction(Body):
    type: Literal["content"]
    content: str | Many[TextPart]


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = Field(None, description="Usage in every chunk.")
    include_obfuscation: bool | None = Field(None, description="Has no effect.")


Bookkeeping = Annotated[Any, Field(description="Accepted, with no effect.")]


class Generation(Body, Parameters):
    model: str | None = Field(None, description="By default the first that generates.")
    max_completion_tokens: Count | None = Field(None, description="Overrides `max_tokens`.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    prediction: Prediction | None = None
    return_token_ids: bool | None = None
    cache_salt: str | None = Field(None, description="Only equal salts share cache and drafts.")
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


class ChatBody(Generation):
    messages: Many[Message] = Field(min_length=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    tools: Many[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = Field(None, description="`none` turns thinking off.")
    modalities: Many[Literal["text"]] | None = None
    verbosity: Bookkeeping = None


class CompletionBody(Generation):
    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    logprobs: int | None = Field(None, ge=0, description="Alternatives for each token.")
    echo: bool | None = None
    best_of: Count | None = Field(None, description="Must equal `n`.")
    suffix: Literal[""] | None = None


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = Field(None, description="To `prompt`. By default true.")
    messages: Many[Message] | None = Field(None, min_length=1)
    tools: Many[Tool] | None = None
    add_generation_prompt: bool | None = Field(None, description="To `messages`. By default true.")
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Many[int]


def text_of(content: str | list[Part] | list[TextPart] | None, separator: str = "\n") -> str:
    if isinstance(content, list):
        return separator.join(part.text for part in content)
    return content or ""
