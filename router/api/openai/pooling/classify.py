"""POST /classify"""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from .....workers.common.protocol.encoding import Encoded
from ....frontend.encoders import Classifier
from ...openapi import documented
from ...server.body import read_body
from ...server.responses import json_fragment
from .bodies import ResultList, encoder_for, list_head
from .inputs import InputsBody, answer

router = APIRouter()


class ClassifyBody(InputsBody):
    pass


class Classification(BaseModel):
    index: int
    label: str = Field(description="The label with the highest score.")
    probs: list[float]
    num_classes: int


class Classifications(ResultList):
    data: list[Classification]


@router.post("/classify", **documented(ClassifyBody, Classifications))
async def classify(http: HttpRequest) -> Response:
    """Return each input's probability of each label, or a reward model's score."""
    body = await read_body(http, ClassifyBody)
    model = await encoder_for(http, body.model, Classifier)
    return await answer(http, model, body, "classify", _content)


def _content(encoded: Encoded) -> dict[str, Any]:
    data = [
        json_fragment(
            {
                "index": index,
                "label": encoded.labels[row.argmax()],
                "probs": row.astype(float),
                "num_classes": len(row),
            }
        )
        for index, row in enumerate(encoded.rows)
    ]
    return list_head("classify") | {"data": data}
