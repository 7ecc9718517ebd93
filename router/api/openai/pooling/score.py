"""POST /v1/score, also at /score"""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from .....configs.api import Many
from .....workers.common.protocol.errors import InvalidRequest
from ....frontend.encoders import Reranker, Scorer
from ...context import context_of
from ...openapi import documented
from ...server.body import read_body
from .bodies import PairsBody, ResultList, dispatch, encoder_for, list_head, with_usage

router = APIRouter()

Texts = str | Many[str] | None


class ScoreBody(PairsBody):
    queries: Texts = Field(None, description="One query for all documents, or one for each.")
    documents: Texts = None
    text_1: Texts = Field(None, description="This and `data_1` mean `queries`.")
    text_2: Texts = Field(None, description="This, `data_2` and `items` mean `documents`.")
    data_1: Texts = None
    data_2: Texts = None
    items: Texts = None

    def texts(self, *names: str) -> list[str]:
        """Return the texts of whichever one of the synonymous fields `names` was given."""
        given = [value for name in names if (value := getattr(self, name)) is not None]
        if len(given) != 1:
            raise InvalidRequest(f"Give exactly one of {', '.join(names)}.", names[0])
        return [given[0]] if isinstance(given[0], str) else given[0]


class Score(BaseModel):
    object: Literal["score"]
    index: int
    score: float


class Scores(ResultList):
    data: list[Score]


@router.post("/score", include_in_schema=False)
@router.post("/v1/score", **documented(ScoreBody, Scores))
async def score(http: HttpRequest) -> Response:
    """Score each pair, with a reranker or by the cosine of an embedding model's vectors."""
    body = await read_body(http, ScoreBody)
    model = await encoder_for(http, body.model, Scorer, preferred=Reranker)
    queries = body.texts("queries", "text_1", "data_1")
    documents = body.texts("documents", "text_2", "data_2", "items")
    model = model.cutting(body.max_tokens_per_query, body.max_tokens_per_doc)
    limits = context_of(http).settings.limits
    truncate = body.truncate_prompt_tokens
    encoded = await dispatch(
        http, model, model.score(queries, documents, limits, truncate, body.instruction)
    )
    scores = encoded.rows[:, 0].tolist()
    data = [
        {"object": "score", "index": index, "score": value} for index, value in enumerate(scores)
    ]
    return with_usage(list_head("score") | {"data": data}, model, encoded)
