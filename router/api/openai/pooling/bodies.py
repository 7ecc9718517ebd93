"""The request fields and the dispatch that the encoders' routes share."""

import secrets
import time
from collections.abc import Awaitable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from .....configs.api import Count
from .....workers.common.protocol.encoding import Encoded
from ....frontend.encoders import Encoder
from ....frontend.fingerprint import HEADER, fingerprint
from ....frontend.options.unsupported import NO_IMAGE_OPTIONS, Unsupported
from ....frontend.options.validation import Strict
from ....log_context import Phase, current_log_context
from ...context import context_of
from ...server.body import RequestId
from ...server.responses import json_response, unless_disconnected
from ...tenants.metering import usage_of

Kind = TypeVar("Kind", bound=Encoder)


class EncoderBody(Strict):
    """The fields that every encoder route takes."""

    model: str | None = None
    truncate_prompt_tokens: Count | Literal[-1] | None = Field(
        None, description="Cut each item to this many tokens; -1 is the model's limit."
    )
    user: str | None = None
    request_id: RequestId | None = None
    priority: int | None = Field(None, description="This has no effect: requests take turns.")
    cache_salt: str | None = Field(None, description="This has no effect: nothing is cached.")
    padding: Annotated[Any, Unsupported("inputs are never padded", default="do_not_pad")] = None
    mm_processor_kwargs: Annotated[Any, NO_IMAGE_OPTIONS] = None


class PairsBody(EncoderBody):
    """The fields of a route that scores pairs of texts."""

    instruction: str | None = Field(
        None, description="This tells Qwen3-Reranker what counts as relevant."
    )
    max_tokens_per_query: int = Field(0, ge=0, description="Cut the query; 0 is no limit.")
    max_tokens_per_doc: int = Field(0, ge=0, description="Cut each document; 0 is no limit.")
    truncation_side: Annotated[
        Any, Unsupported("a pair's texts lose their ends", default="right")
    ] = None


class EncoderUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class ResultList(BaseModel):
    """The fields of a reply that `list_head` and `with_usage` write."""

    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: EncoderUsage


async def encoder_for(
    http: HttpRequest, name: str | None, kind: type[Kind], preferred: type = object
) -> Kind:
    """Return the encoder that `Catalog.encoder` finds, bound to the request's tenant."""
    model = await context_of(http).catalog.encoder(name, kind, preferred)
    return model.for_tenant(http.state.tenant)


async def dispatch(http: HttpRequest, model: Encoder, work: Awaitable[Encoded]) -> Encoded:
    """Await an encoder's `work`, and record it in the log, the trace and the tenant's usage."""
    http.state.dispatched = True
    log_context = current_log_context()
    began = time.monotonic()
    log_context.model = model.name
    encoded = await unless_disconnected(http, work)
    log_context.prompt_tokens = encoded.tokens
    if log_context.phases is not None:
        log_context.phases.append(Phase("encode", began, time.monotonic(), {}))
    if usage := usage_of(http.scope):
        usage.count_prompt(encoded.tokens)
    return encoded


def list_head(prefix: str) -> dict[str, Any]:
    """Return the fields with which vLLM begins a list of results. Its id starts with `prefix`."""
    return {
        "id": f"{prefix}-{secrets.token_hex(16)}",
        "object": "list",
        "created": int(time.time()),
    }


def with_usage(content: dict[str, Any], model: Encoder, encoded: Encoded) -> Response:
    """Return `content` as a response, with the model's name, usage and fingerprint."""
    usage = {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens}
    headers = {HEADER: fingerprint(encoded.version or model.version, model.settings_digest)}
    return json_response(content | {"model": model.name, "usage": usage}, headers)
