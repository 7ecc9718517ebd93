"""POST /pooling"""

from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from .....workers.common.protocol.encoding import Encoded, PoolingTask
from ....frontend.encoders import Classifier, Embedder, Encoder, TokenClassifier
from ...openapi import documented
from ...server.body import read_body
from ...server.responses import json_fragment
from .bodies import ResultList, encoder_for, list_head
from .inputs import VectorsBody, answer

# The kind of model that a request gets if it names a task and no model.
_KINDS: dict[PoolingTask | None, type[Encoder]] = {
    None: Encoder,
    "embed": Embedder,
    "token_embed": Embedder,
    "classify": Classifier,
    "token_classify": TokenClassifier,
}

router = APIRouter()


class PoolingBody(VectorsBody):
    task: PoolingTask | None = Field(None, description="The default is what the model is made for.")


class Pooled(BaseModel):
    object: Literal["pooling"]
    index: int
    data: list[list[float]] | list[float] | str


class PooledList(ResultList):
    data: list[Pooled]
    labels: list[str] | None = Field(None, description="What a classifier's columns stand for.")


@router.post("/pooling", **documented(PoolingBody, PooledList))
async def pooling(http: HttpRequest) -> Response:
    """Return a model's output for each input, or for each of its tokens."""
    body = await read_body(http, PoolingBody)
    model = await encoder_for(http, body.model, Encoder, preferred=_KINDS[body.task])

    def content(encoded: Encoded) -> dict[str, Any]:
        data = [
            json_fragment({"object": "pooling", "index": index, "data": body.written(numbers)})
            for index, numbers in enumerate(encoded.by_input())
        ]
        labels = {"labels": encoded.labels} if encoded.labels else {}
        return list_head("pool") | {"data": data} | labels

    return await answer(http, model, body, body.task or model.default_task, content)
