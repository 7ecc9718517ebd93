"""POST /v1/embeddings"""

from base64 import b64encode
from typing import Literal, cast

import numpy as np
from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from .....configs.api import Count, Many
from .....workers.common.executors import TEXT_EXECUTOR
from .....workers.common.protocol.encoding import Encoded
from ....frontend.encoders import Embedder
from ...context import context_of
from ...openapi import documented
from ...server.body import read_body
from ...server.responses import json_fragment
from .bodies import EncoderBody, EncoderUsage, dispatch, encoder_for, with_usage

_INLINE_NUMBERS = 2**15  # a reply with more is built off the event loop

router = APIRouter()


class EmbeddingsBody(EncoderBody):
    input: str | Many[int] | Many[str] | Many[Many[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = Field(None, description="Keep this many leading dimensions.")
    prompt_name: str | None = Field(
        None, description="Which of the model's prompts goes first, such as `query` or `document`."
    )


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: EncoderUsage


@router.post("/v1/embeddings", **documented(EmbeddingsBody, Embeddings))
async def embeddings(http: HttpRequest) -> Response:
    """Return a vector for each input.

    Token ids are the model's own, and must include its special tokens.
    """
    body = await read_body(http, EmbeddingsBody)
    model = await encoder_for(http, body.model, Embedder)
    given = body.input
    single = isinstance(given, str) or (given and isinstance(given[0], int))
    inputs = cast(list[str] | list[list[int]], [given] if single else given)
    limits = context_of(http).settings.limits
    work = model.embed(
        inputs, limits, body.truncate_prompt_tokens, body.dimensions, body.prompt_name
    )
    encoded = await dispatch(http, model, work)
    if encoded.rows.size <= _INLINE_NUMBERS:
        return _response(model, encoded, body.encoding_format)
    return await TEXT_EXECUTOR.run(
        http.state.tenant.id, _response, model, encoded, body.encoding_format
    )


def _response(model: Embedder, encoded: Encoded, encoding: str) -> Response:
    data = [
        json_fragment({"object": "embedding", "index": index, "embedding": _vector(row, encoding)})
        for index, row in enumerate(encoded.rows)
    ]
    return with_usage({"object": "list", "data": data}, model, encoded)


def _vector(row: np.ndarray, encoding: str) -> str | np.ndarray:
    if encoding == "base64":
        return b64encode(row.astype("<f4").tobytes()).decode()
    # The shortest decimals of a float32 would parse to other numbers than base64 gives.
    return row.astype(np.float64)
