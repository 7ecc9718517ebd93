"""The routes that need the admin key: /workers, emptying the cache, and changing adapters."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....workers.common.protocol.errors import InvalidRequest, NotFound
from ...frontend.lora.registry import MAX_NAME_LENGTH, AdapterRegistry
from ...frontend.model import GeneratingModel
from ...frontend.options.validation import Strict, shown
from ..context import context_of
from ..errors import Forbidden
from ..openai.models import Model
from ..openai.responses.store import store_of
from ..openapi import documented
from ..server.body import read_body, read_optional_body
from ..server.responses import json_response
from .operations import operations_of

router = APIRouter()

# vLLM's clients send these query parameters. They are accepted, and have no effect.
_VLLM_RESET_PARAMETERS = ("reset_running_requests", "reset_external")

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


class LoadBody(Strict):
    lora_name: Name = Field(description="The model name by which requests select the adapter.")
    lora_path: str = Field(
        max_length=4096, description="The adapter's folder, inside `lora.folder` or relative to it."
    )
    load_inplace: bool = Field(
        False, description="If true, a loaded adapter of that name is replaced."
    )
    model: str | None = Field(
        None, description="The base model, needed if several models allow loading."
    )


class UnloadBody(Strict):
    lora_name: Name


class Unloaded(BaseModel):
    id: str
    object: Literal["model"]
    deleted: Literal[True]


class ResetBody(Strict):
    tenant: str | None = Field(
        None, max_length=256, description="The tenant whose blocks are dropped. By default, all."
    )
    model: str | None = Field(
        None, description="The model whose blocks are dropped. By default, all."
    )


class WasReset(BaseModel):
    success: bool
    workers: list[str]


class Workers(BaseModel):
    workers: list[dict[str, Any]]
    encoders: list[dict[str, Any]]


@router.get("/workers", response_model=Workers)
async def workers(http: HttpRequest) -> Response:
    """List the generating workers and the encoders."""
    operations = operations_of(http)
    generating, encoders = await asyncio.gather(operations.workers(), operations.encoders())
    return json_response({"workers": generating, "encoders": encoders})


@router.post("/reset_prefix_cache", **documented(ResetBody, WasReset, body_required=False))
async def reset_prefix_cache(http: HttpRequest) -> Response:
    """Empty the prefix cache.

    Once this returns, no tier holds the blocks. Running requests continue. A reset of one tenant
    on all models also deletes that tenant's stored responses.
    """
    for name in http.query_params:
        if name not in _VLLM_RESET_PARAMETERS:
            message = f"The URL has the parameter {shown(name)}; give tenant and model as JSON."
            raise InvalidRequest(message, name[:80])
    body = await read_optional_body(http, ResetBody)
    if body.model is not None:
        context_of(http).catalog.find(body.model, GeneratingModel)  # refuses an unknown model
    elif body.tenant is not None:
        await store_of(http).delete_all(body.tenant)
    workers = await operations_of(http).reset_cache(body.model, body.tenant)
    return json_response({"success": True, "workers": workers})


@router.post("/v1/load_lora_adapter", **documented(LoadBody, Model))
async def load_lora_adapter(http: HttpRequest) -> Response:
    """Load a LoRA adapter. Once this returns, every router serves it."""
    registry = _changeable_registry(http)
    catalog = context_of(http).catalog
    body = await read_body(http, LoadBody)
    name = body.lora_name
    base = catalog.find(_base_name(body.model, registry), GeneratingModel)
    taken = InvalidRequest(f"lora_name is {name!r}, which is a model's name.", "lora_name")
    if name in catalog:
        raise taken
    base = await context_of(http).generating_model(base.name)  # wakes it, if it is asleep
    targets = (await base.generator.worker_info()).lora
    if not targets or base.name not in registry.folders:
        raise InvalidRequest(f"{base.name} was replaced by a model without lora.folder.", "model")
    await registry.load(name, body.lora_path, base.name, targets, body.load_inplace)
    # A model's load looks for adapters after it is listed, so of two that race, one sees the other.
    if await operations_of(http).is_model_name(name):
        with suppress(NotFound):
            await registry.unload(name)
        raise taken
    catalog = await context_of(http).with_adapters(name)
    return json_response(await catalog.describe(name))


@router.post("/v1/unload_lora_adapter", **documented(UnloadBody, Unloaded))
async def unload_lora_adapter(http: HttpRequest) -> Response:
    """Unload a LoRA adapter. Running requests finish with it."""
    registry = _changeable_registry(http)
    body = await read_body(http, UnloadBody)
    await registry.unload(body.lora_name)
    return json_response({"id": body.lora_name, "object": "model", "deleted": True})


def _changeable_registry(http: HttpRequest) -> AdapterRegistry:
    """Return the adapter registry, or raise a 403 if no model allows loading while serving."""
    registry = context_of(http).adapters
    if not registry.folders:
        raise Forbidden("Loading adapters while serving is off; lora.folder turns it on.")
    return registry


def _base_name(given: str | None, registry: AdapterRegistry) -> str:
    """Return the name of the base model, which may be left out if only one allows loading."""
    if given is None and len(registry.folders) == 1:
        return next(iter(registry.folders))
    if given is None or given not in registry.folders:
        raise InvalidRequest(
            f"model is {shown(given)}, but it should be a model that allows loading adapters: "
            f"{', '.join(registry.folders)}.",
            "model",
        )
    return given
