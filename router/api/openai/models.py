"""GET /v1/models"""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ..context import context_of
from ..server.responses import json_response

router = APIRouter()


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None  # in tokens
    version: str | None  # changes with the weights, the config and the tokenizer
    parent: str | None = None  # the base model of an adapter


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]


@router.get("/v1/models", response_model=ModelList)
async def list_models(http: HttpRequest) -> Response:
    """List the served models and adapters."""
    catalog = await context_of(http).with_adapters()
    return json_response({"object": "list", "data": await catalog.describe_all()})


@router.get("/v1/models/{model:path}", response_model=Model)
async def retrieve_model(http: HttpRequest, model: str) -> Response:
    """Describe one model or adapter."""
    catalog = await context_of(http).with_adapters(model)
    return json_response(await catalog.describe(model))
