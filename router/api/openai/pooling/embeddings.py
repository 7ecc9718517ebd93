"""POST /v1/embeddings"""

from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from .....workers.common.protocol.encoding import Encoded
from ....frontend.encoders import Embedder
from ...openapi import documented
from ...server.body import read_body
from ...server.responses import json_fragment
from .bodies import EncoderUsage, encoder_for
from .inputs import VectorsBody, answer

router = APIRouter()


class EmbeddingsBody(VectorsBody):
    pass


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

    def content(encoded: Encoded) -> dict[str, Any]:
        data = [
            json_fragment({"object": "embedding", "index": index, "embedding": body.written(row)})
            for index, row in enumerate(encoded.rows)
        ]
        return {"object": "list", "data": data}

    return await answer(http, model, body, "embed", content)
