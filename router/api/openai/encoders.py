"""What the embedding and reranking routes share."""

import time
from collections.abc import Awaitable
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....configs.api import Count
from ....workers.protocol.encoding import Encoded
from ...frontend.encoders import Encoder
from ...frontend.fingerprint import HEADER, fingerprint
from ...frontend.validation import Strict
from ...trail import Phase, current_trail
from ..body import RequestId
from ..context import context_of
from ..tenants.metering import ticket_of
from ..transport import json_response, unless_disconnected

Kind = TypeVar("Kind", bound=Encoder)


class EncoderBody(Strict):
    model: str | None = None
    truncate_prompt_tokens: Count | Literal[-1] | None = Field(
        None, description="Cut each item to this many tokens; -1 is the model's limit."
    )
    user: str | None = None
    request_id: RequestId | None = None


class EncoderUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


async def encoder_for(
    http: HttpRequest, name: str | None, kind: type[Kind], preferred: type = object
) -> Kind:
    model = await context_of(http).catalog.encoder(name, kind, preferred)
    return model.serving(http.state.tenant)


async def dispatch(http: HttpRequest, model: Encoder, work: Awaitable[Encoded]) -> Encoded:
    http.state.dispatched = True
    trail, began = current_trail(), time.monotonic()
    trail.model = model.name
    encoded = await unless_disconnected(http, work)
    trail.prompt_tokens = encoded.tokens
    if trail.phases is not None:
        trail.phases.append(Phase("encode", began, time.monotonic(), {}))
    if ticket := ticket_of(http.scope):
        ticket.count_prompt(encoded.tokens)
    return encoded


def with_usage(content: dict[str, Any], model: Encoder, encoded: Encoded) -> Response:
    usage = {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens}
    headers = {HEADER: fingerprint(encoded.version or model.version, model.settings_digest)}
    return json_response(content | {"model": model.name, "usage": usage}, headers)
