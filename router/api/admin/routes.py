"""The routes that need the admin key: /workers, emptying the cache, and changing adapters."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.lora.registry import MAX_NAME_LENGTH, AdapterRegistry
from ...frontend.model import GeneratingModel
from ...frontend.options.validation import Strict, shown
from ..context import context_of
from ..errors import Forbidden
from ..openai.models import Model
from ..openapi import documented
from ..server.body import read_body, read_optional_body
from ..server.responses import json_response
from .operations import operations_of

router = APIRouter()

_VLLM_RESET_PARAMETERS = ("reset_running_requests", "reset_external")  # they change nothing here

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


class LoadBody(Strict):
    lora_name: Name = Field(description="What requests will call it.")
    lora_path: str = Field(max_length=4096, description="Inside `lora.folder`, or relative to it.")
    load_inplace: bool = Field(False, description="Replaces a loaded adapter of that name.")
    model: str | None = Field(None, description="Its base, if several models allow loading.")


class UnloadBody(Strict):
    lora_name: Name


class Unloaded(BaseModel):
    id: str
    object: Literal["model"]
    deleted: Literal[True]


class ResetBody(Strict):
    tenant: str | None = Field(None, max_length=256, description="By default every tenant's.")
    model: str | None = Field(None, description="By default every model's.")


class WasReset(BaseModel):
    success: bool
    workers: list[str]


class Workers(BaseModel):
    workers: list[dict[str, Any]]
    encoders: list[dict[str, Any]]


@router.get("/workers", response_model=Workers)
async def workers(http: HttpRequest) -> Response:
    """The generating workers, and apart from them the encoders."""
    operations = operations_of(http)
    generating, encoders = await asyncio.gather(operations.workers(), operations.encoders())
    return json_response({"workers": generating, "encoders": encoders})


@router.post("/reset_prefix_cache", **documented(ResetBody, WasReset, body_required=False))
async def reset_prefix_cache(http: HttpRequest) -> Response:
    """Once this returns, no tier has the blocks. Requests under way go on."""
    for name in http.query_params:
        if name not in _VLLM_RESET_PARAMETERS:
            message = f"The URL has the parameter {shown(name)}; give tenant and model as JSON."
            raise InvalidRequest(message, name[:80])
    context, body = context_of(http), await read_optional_body(http, ResetBody)
    if body.model is not None:
        context.catalog.find(body.model, GeneratingModel)
    workers = await operations_of(http).reset_cache(body.model, body.tenant)
    return json_response({"success": True, "workers": workers})


@router.post("/v1/load_lora_adapter", **documented(LoadBody, Model))
async def load_lora_adapter(http: HttpRequest) -> Response:
    """Once this returns, every router serves the adapter."""
    registry, catalog = _changeable_registry(http), context_of(http).catalog
    body = await read_body(http, LoadBody)
    name, base = body.lora_name, catalog.find(_base_name(body.model, registry), GeneratingModel)
    if name in catalog:
        raise InvalidRequest(f"lora_name is {name!r}, which is a model's name.", "lora_name")
    targets = (await base.generator.worker_info()).lora
    assert targets, "a model with a folder has room for adapters"
    await registry.load(name, body.lora_path, base.name, targets, body.load_inplace)
    catalog = await context_of(http).with_adapters(name)
    return json_response(await catalog.describe(name))


@router.post("/v1/unload_lora_adapter", **documented(UnloadBody, Unloaded))
async def unload_lora_adapter(http: HttpRequest) -> Response:
    """Requests under way finish with the adapter."""
    registry = _changeable_registry(http)
    body = await read_body(http, UnloadBody)
    await registry.unload(body.lora_name)
    return json_response({"id": body.lora_name, "object": "model", "deleted": True})


def _changeable_registry(http: HttpRequest) -> AdapterRegistry:
    registry = context_of(http).adapters
    if not registry.folders:
        raise Forbidden("Loading adapters while serving is off; lora.folder turns it on.")
    return registry


def _base_name(given: str | None, registry: AdapterRegistry) -> str:
    if given is None and len(registry.folders) == 1:
        return next(iter(registry.folders))
    if given is None or given not in registry.folders:
        raise InvalidRequest(
            f"model is {shown(given)}, but it should be a model that allows loading adapters: "
            f"{', '.join(registry.folders)}.",
            "model",
        )
    return given
