"""The routes that describe the server: its models, health, workers and metrics."""

import asyncio

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from ...workers.protocol.errors import Unavailable
from .adapters import catalog_of
from .context import context_of
from .responses import Model, ModelList, Status, Workers
from .transport import json_response

probes = APIRouter()
router = APIRouter()
admin = APIRouter()


@probes.get("/health", response_model=Status)
async def health() -> Response:
    """The router is running."""
    return json_response({"status": "ok"})


@probes.get("/ready", response_model=Status)
async def ready(http: HttpRequest) -> Response:
    """A worker's engine loop is alive."""
    if not await context_of(http).operations.ready():
        raise Unavailable("No worker is ready.")
    return json_response({"status": "ok"})


@probes.get("/metrics", response_class=PlainTextResponse)
async def metrics(http: HttpRequest) -> Response:
    """Of every router and worker, for Prometheus."""
    return Response(await context_of(http).operations.metrics(), media_type=CONTENT_TYPE_LATEST)


@admin.get("/workers", response_model=Workers)
async def workers(http: HttpRequest) -> Response:
    """The generating workers, and apart from them the encoders."""
    operations = context_of(http).operations
    generating, encoders = await asyncio.gather(operations.workers(), operations.encoders())
    return json_response({"workers": generating, "encoders": encoders})


@router.get("/v1/models", response_model=ModelList)
async def list_models(http: HttpRequest) -> Response:
    return json_response({"object": "list", "data": (await catalog_of(http)).describe_all()})


@router.get("/v1/models/{model:path}", response_model=Model)
async def retrieve_model(http: HttpRequest, model: str) -> Response:
    return json_response((await catalog_of(http, model)).describe(model))
