"""POST /tokenize and /detokenize"""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....configs.api import Many
from ....workers.common.executors import TEXT_EXECUTOR
from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.conversation import Conversation
from ...frontend.encoders import Encoder, PendingEncoder
from ...frontend.options.options import Caller, Options
from ...frontend.options.validation import Strict
from ..context import context_of
from ..generating import given_as
from ..openapi import documented
from ..server.body import read_body
from ..server.responses import json_response, unless_disconnected
from .chat_tools import ChatMessage, ChatTool
from .pooling.bodies import dispatch, encoder_for

router = APIRouter()


class TokenizeBody(Strict):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = Field(
        None, description="This applies to `prompt`, and is true by default."
    )
    messages: Many[ChatMessage] | None = Field(None, min_length=1)
    tools: Many[ChatTool] | None = None
    add_generation_prompt: bool | None = Field(
        None, description="This applies to `messages`, and is true by default."
    )
    continue_final_message: bool | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Strict):
    model: str | None = None
    tokens: Many[int]


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(BaseModel):
    prompt: str


@router.post("/tokenize", **documented(TokenizeBody, Tokenized))
async def tokenize(http: HttpRequest) -> Response:
    """Tokenize `prompt` as a completion or an encoder would, or `messages` as a chat would."""
    body = await read_body(http, TokenizeBody)
    context = context_of(http)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequest("Give either prompt or messages.", "prompt")
    if context.catalog.is_kind(body.model, Encoder | PendingEncoder):
        return await _for_encoder(http, body, await encoder_for(http, body.model, Encoder))
    model = await context.generating_model(body.model)
    caller = Caller(limits=context.settings.limits, tenant=http.state.tenant, salt=http.state.salt)
    model.rules.check_allowed(body.model_fields_set, caller)
    worker_info = await model.generator.worker_info()
    if body.messages is None:
        work = model.tokenize(
            body.prompt or "", body.add_special_tokens is not False, caller.tenant.id
        )
    else:
        work = model.tokenize_chat(given_as(Conversation, body), given_as(Options, body), caller)
    tokens = await unless_disconnected(http, work)
    pieces: list[str] | None = None
    if body.return_token_strs:
        pieces = await TEXT_EXECUTOR.run(caller.tenant.id, list, map(model.tokenizer.piece, tokens))
    return _tokenized(tokens, worker_info.capacity.context_tokens, pieces)


async def _for_encoder(http: HttpRequest, body: TokenizeBody, model: Encoder) -> Response:
    if body.prompt is None:
        raise InvalidRequest(f"messages is given, but {model.name} takes a prompt.", "messages")
    encoded = await dispatch(
        http, model, model.tokenize(body.prompt, body.add_special_tokens is not False)
    )
    pieces = encoded.pieces if body.return_token_strs else None
    return _tokenized(encoded.token_ids[0], model.max_tokens, pieces)


def _tokenized(tokens: Sequence[int], limit: int | None, pieces: Sequence[str] | None) -> Response:
    return json_response(
        {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": pieces}
    )


@router.post("/detokenize", **documented(DetokenizeBody, Detokenized))
async def detokenize(http: HttpRequest) -> Response:
    """Return the text of `tokens`, special tokens included."""
    body = await read_body(http, DetokenizeBody)
    model = await context_of(http).generating_model(body.model)
    return json_response({"prompt": await model.detokenize(body.tokens, http.state.tenant.id)})
