"""POST /v1/rerank, also at /rerank and /v2/rerank"""

import secrets

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from .....configs.api import Many
from ....frontend.encoders import Reranker
from ....frontend.options.validation import Strict
from ...context import context_of
from ...openapi import documented
from ...server.body import off_loop_if_large, read_body
from .bodies import EncoderUsage, PairsBody, dispatch, encoder_for, with_usage

router = APIRouter()


class Document(Strict):
    text: str


class RerankBody(PairsBody):
    query: str = Field(min_length=1)
    documents: Many[str | Document]
    top_n: int = Field(0, ge=0, description="How many of the best to return; 0 is all.")
    return_documents: bool = True

    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]


class RankedDocument(BaseModel):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(BaseModel):
    id: str
    results: list[RankedDocument]
    model: str
    usage: EncoderUsage


@router.post("/rerank", include_in_schema=False)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/v1/rerank", **documented(RerankBody, Ranking))
async def rerank(http: HttpRequest) -> Response:
    """Rank the documents by their relevance to the query, most relevant first."""
    body = await read_body(http, RerankBody)
    model = await encoder_for(http, body.model, Reranker)
    model = model.cutting(body.max_tokens_per_query, body.max_tokens_per_doc)
    limits = context_of(http).settings.limits
    texts = await off_loop_if_large(http, body.texts)
    encoded = await dispatch(
        http,
        model,
        model.rerank(body.query, texts, limits, body.truncate_prompt_tokens, body.instruction),
    )
    scores = encoded.rows[:, 0].tolist()
    best = sorted(range(len(texts)), key=scores.__getitem__, reverse=True)[: body.top_n or None]
    results = []
    for index in best:
        result = {"index": index, "relevance_score": scores[index]}
        if body.return_documents:
            result["document"] = {"text": texts[index]}
        results.append(result)
    return with_usage({"id": f"rerank-{secrets.token_hex(16)}", "results": results}, model, encoded)
