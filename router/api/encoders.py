"""POST /v1/embeddings and /v1/rerank"""

import secrets
from base64 import b64encode
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ...configs.api import Count, Many
from ...workers.protocol.encoding import EmbedRequest, Encoded, EncoderRequest, RerankRequest
from ...workers.protocol.errors import InvalidRequest
from .body import Body, read_body
from .checks import check_count
from .context import context_of
from .openapi import documented
from .transport import json_response, unless_disconnected

router = APIRouter()


@dataclass(frozen=True)
class _Model:
    name: str
    encode: Callable[[EncoderRequest], Awaitable[Encoded]]


class Embedder(_Model):
    pass


class Reranker(_Model):
    pass


class _EncoderBody(Body):
    model: str | None = None
    truncate_prompt_tokens: Count | Literal[-1] | None = Field(
        None, description="Cut each item to this many tokens; -1 is the model's limit."
    )
    user: str | None = None


class EmbeddingsBody(_EncoderBody):
    input: str | Many[int] | Many[str] | Many[Many[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = Field(None, description="Keep this many leading dimensions.")


class Document(Body):
    text: str


class RerankBody(_EncoderBody):
    query: str = Field(min_length=1)
    documents: Many[str | Document]
    top_n: int = Field(0, ge=0, description="How many of the best to return; 0 is all.")
    return_documents: bool = True


class EncoderUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: EncoderUsage


class RankedDocument(BaseModel):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(BaseModel):
    id: str
    results: list[RankedDocument]
    model: str
    usage: EncoderUsage


@router.post("/v1/embeddings", **documented(EmbeddingsBody, Embeddings))
async def embeddings(http: HttpRequest) -> Response:
    """A vector for each input. Token ids are fed as they are, with no special tokens added."""
    body = await read_body(http, EmbeddingsBody)
    model = context_of(http).catalog.find(body.model, Embedder)
    given = body.input
    single = isinstance(given, str) or (given and isinstance(given[0], int))
    inputs = cast(list[str] | list[list[int]], [given] if single else given)
    _check_size(http, "input", len(inputs))
    request = EmbedRequest(inputs, body.truncate_prompt_tokens, body.dimensions)
    answer = await _ask(http, model, request)
    if body.encoding_format == "base64":
        vectors: Any = [b64encode(row.tobytes()).decode() for row in answer.rows.astype("<f4")]
    else:  # widened, or the shortest decimals would parse to other numbers than base64 gives
        vectors = answer.rows.astype(np.float64, order="C")
    data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
    return _reply({"object": "list", "data": data}, model, answer)


@router.post("/v1/rerank", **documented(RerankBody, Ranking))
async def rerank(http: HttpRequest) -> Response:
    """The documents, from the most relevant to the query down."""
    body = await read_body(http, RerankBody)
    model = context_of(http).catalog.find(body.model, Reranker)
    _check_size(http, "documents", len(body.documents))
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    answer = await _ask(http, model, RerankRequest(body.query, texts, body.truncate_prompt_tokens))
    scores = answer.rows[:, 0].tolist()
    best = sorted(range(len(texts)), key=scores.__getitem__, reverse=True)[: body.top_n or None]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in best
    ]
    return _reply({"id": f"rerank-{secrets.token_hex(16)}", "results": results}, model, answer)


def _check_size(http: HttpRequest, field: str, count: int) -> None:
    if not count:
        raise InvalidRequest(f"{field} is empty; it needs at least one item.", field)
    check_count(field, count, context_of(http).settings.limits.inputs)


async def _ask(http: HttpRequest, model: _Model, request: EncoderRequest) -> Encoded:
    http.state.dispatched = True
    return await unless_disconnected(http, model.encode(request))


def _reply(content: dict[str, Any], model: _Model, answer: Encoded) -> Response:
    usage = {"prompt_tokens": answer.tokens, "total_tokens": answer.tokens}
    return json_response(content | {"model": model.name, "usage": usage})
