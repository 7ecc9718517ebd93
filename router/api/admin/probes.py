"""The routes that need no key: health, readiness, the version and metrics."""

from typing import Literal

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from ....workers.common.protocol.errors import Unavailable
from ..server.responses import json_response
from ..tenants.auth import has_admin_key, visible_models
from .operations import operations_of

router = APIRouter()


class Status(BaseModel):
    status: Literal["ok"]


class Version(BaseModel):
    version: str


@router.get("/health", response_model=Status)
async def health() -> Response:
    """Answer 200 while the router is running."""
    return json_response({"status": "ok"})


@router.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
@router.get("/ready", response_model=Status)
async def ready(http: HttpRequest) -> Response:
    """Answer 200 if a worker's engine loop is alive, and 503 otherwise."""
    if not await operations_of(http).ready():
        raise Unavailable("No worker is ready.")
    return json_response({"status": "ok"})


@router.get("/version", response_model=Version)
async def version(http: HttpRequest) -> Response:
    """Return the version of prefixserve."""
    return json_response({"version": http.app.version})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(http: HttpRequest) -> Response:
    """Return the Prometheus metrics of every router and worker.

    With the admin key, the page also has each tenant's series. It has a model's series only if the
    caller's tenant may use that model or, without a key, if every tenant may.
    """
    page = await operations_of(http).metrics(has_admin_key(http), visible_models(http))
    return Response(page, media_type=CONTENT_TYPE_LATEST)
