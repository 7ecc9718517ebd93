"""POST /tokenize and /detokenize"""

import asyncio
from functools import partial

from fastapi import APIRouter
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ...configs.api import Limits
from ...workers.protocol.errors import InvalidRequest
from .adapters import generating_model
from .body import read_body
from .checks import check_count, check_token_ids
from .context import context_of
from .model import GeneratingModel
from .openapi import documented
from .parameters import check_allowed
from .responses import Detokenized, Tokenized
from .schemas import DetokenizeBody, TokenizeBody
from .transport import json_response
from .vision import Images, read_images

router = APIRouter()

_MOST_CHARACTERS = 2**21  # the tokenizer needs some hundred bytes of memory for each


@router.post("/tokenize", **documented(TokenizeBody, Tokenized))
async def tokenize(http: HttpRequest) -> Response:
    """The tokens that `prompt` would be on /v1/completions, or `messages` in a chat."""
    body, context = await read_body(http, TokenizeBody), context_of(http)
    model = await generating_model(http, body.model)
    check_allowed(body, model)
    card = await model.generator.card()
    images = await read_images(http, model.vision, body.messages or ())
    tokens = await asyncio.to_thread(_tokens, body, model, images, context.settings.limits)
    pieces = list(map(model.tokenizer.piece, tokens)) if body.return_token_strs else None
    return json_response(
        {
            "count": len(tokens),
            "max_model_len": card.capacity.context_tokens,
            "tokens": tokens,
            "token_strs": pieces,
        }
    )


@router.post("/detokenize", **documented(DetokenizeBody, Detokenized))
async def detokenize(http: HttpRequest) -> Response:
    """The text of `tokens`, special ones included."""
    body = await read_body(http, DetokenizeBody)
    model = await generating_model(http, body.model)
    check_token_ids("tokens", body.tokens, (await model.generator.card()).vocabulary)
    return json_response({"prompt": await asyncio.to_thread(model.tokenizer.decode, body.tokens)})


def _tokens(
    body: TokenizeBody, model: GeneratingModel, images: Images, limits: Limits
) -> list[int]:
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequest("Give either prompt or messages.", "prompt")
    if body.messages is None:
        text = body.prompt or ""
        check_count("prompt", len(text), _MOST_CHARACTERS, "characters")
        if body.add_special_tokens is False:
            return model.tokenizer.encode(text)
        return model.tokenizer.encode_prompt(text, templated=False)
    tools = model.defaults.tools(body.tools)
    check_count("tools", len(tools or ()), limits.tools)
    variables = model.template_variables(body.chat_template_kwargs)
    prompted = body.add_generation_prompt is not False
    text = model.template.render(body.messages, tools, variables, prompted)
    check_count("messages", len(text), _MOST_CHARACTERS, "characters")
    return images.prompt(text, partial(model.tokenizer.encode_prompt, templated=True))[0]
