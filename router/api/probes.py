"""The routes that need no key: health, readiness and metrics."""

from typing import Literal

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from ...workers.protocol.errors import Unavailable
from .context import context_of
from .transport import json_response

router = APIRouter()


class Status(BaseModel):
    status: Literal["ok"]


@router.get("/health", response_model=Status)
async def health() -> Response:
    """The router is running."""
    return json_response({"status": "ok"})


@router.get("/ready", response_model=Status)
async def ready(http: HttpRequest) -> Response:
    """A worker's engine loop is alive."""
    if not await context_of(http).operations.ready():
        raise Unavailable("No worker is ready.")
    return json_response({"status": "ok"})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(http: HttpRequest) -> Response:
    """Of every router and worker, for Prometheus."""
    return Response(await context_of(http).operations.metrics(), media_type=CONTENT_TYPE_LATEST)
