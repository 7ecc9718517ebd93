"""What the bodies of chat and completions share, and how they reach the front end."""

import secrets
import time
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, field_validator
from starlette.requests import Request as HttpRequest

from ....configs.api import Count, Many, Parameters
from ...frontend.conversation import TextPart, text_of
from ...frontend.model import GeneratingModel
from ...frontend.options import Caller, Options, ResponseFormat, StreamOptions
from ...frontend.validation import Shape, Strict
from ..body import read_body
from ..context import context_of

Bookkeeping = Annotated[Any, Field(description="Accepted, with no effect.")]


class Prediction(Strict):
    type: Literal["content"]
    content: str | Many[TextPart]


class GenerationBody(Strict, Parameters):
    id_prefix: ClassVar[str]

    model: str | None = Field(None, description="By default the first that generates.")
    max_completion_tokens: Count | None = Field(None, description="Overrides `max_tokens`.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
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

    def as_options(self, **translated: Any) -> Options:
        if self.max_completion_tokens is not None:
            translated["max_tokens"] = self.max_completion_tokens
        if self.prediction is not None:
            translated["prediction"] = text_of(self.prediction.content, separator="")
        return given_as(Options, self, **translated)

    def option_names(self) -> dict[str, str]:
        return {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}


Given = TypeVar("Given", bound=GenerationBody)


async def read_generation(
    http: HttpRequest, shape: type[Given]
) -> tuple[Given, GeneratingModel, Caller]:
    arrival, context = time.monotonic(), context_of(http)
    body = await read_body(http, shape)
    id, limits = f"{shape.id_prefix}-{secrets.token_hex(16)}", context.settings.limits
    caller = Caller(id, limits, http.state.tenant, arrival, body.option_names())
    return body, await context.generating_model(body.model), caller


def given_as(shape: type[Shape], body: Strict, **translated: Any) -> Shape:
    """The fields of `shape` that the client gave. They have been validated as part of `body`."""
    given = {
        name: getattr(body, name) for name in body.model_fields_set & shape.model_fields.keys()
    }
    return _blank(shape).model_copy(update=given | translated)


@cache
def _blank(shape: type[Strict]) -> Any:
    return shape.model_construct()
