"""Adapters as models, and POST /v1/load_lora_adapter and /v1/unload_lora_adapter"""

from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ...workers.protocol.errors import InvalidRequest
from ..frontend.adapters import MAX_NAME_LENGTH, AdapterRegistry
from .body import Body, read_body
from .catalog import Catalog
from .checks import shown
from .context import context_of
from .errors import Forbidden
from .model import GeneratingModel
from .openapi import documented
from .responses import Model
from .transport import json_response

admin = APIRouter()

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


class LoadBody(Body):
    lora_name: Name = Field(description="What requests will call it.")
    lora_path: str = Field(max_length=4096, description="Inside `lora.folder`, or relative to it.")
    load_inplace: bool = Field(False, description="Replaces a loaded adapter of that name.")
    model: str | None = Field(None, description="Its base, if several models allow loading.")


class UnloadBody(Body):
    lora_name: Name


class Unloaded(BaseModel):
    id: str
    object: Literal["model"]
    deleted: Literal[True]


async def catalog_of(http: HttpRequest, name: str | None = None) -> Catalog:
    """The models, and the adapter of this name if there is one, or else every adapter."""
    catalog, registry = context_of(http).catalog, context_of(http).adapters
    entry = await registry.find(name) if name else None
    entries = [entry] if entry else await registry.entries()
    return catalog.plus(
        [catalog.find(model, GeneratingModel).under(adapter) for model, adapter in entries]
    )


async def generating_model(http: HttpRequest, name: str | None) -> GeneratingModel:
    catalog = context_of(http).catalog
    if name is not None and name not in catalog:
        catalog = await catalog_of(http, name)
    return catalog.find(name, GeneratingModel)


@admin.post("/v1/load_lora_adapter", **documented(LoadBody, Model))
async def load_lora_adapter(http: HttpRequest) -> Response:
    """Once this returns, every router serves the adapter."""
    registry, catalog = _changeable_registry(http), context_of(http).catalog
    body = await read_body(http, LoadBody)
    name, base = body.lora_name, catalog.find(_base_name(body.model, registry), GeneratingModel)
    if name in catalog:
        raise InvalidRequest(f"lora_name is {name!r}, which is a model's name.", "lora_name")
    targets = (await base.generator.card()).lora
    assert targets, "a model with a folder has room for adapters"
    await registry.load(name, body.lora_path, base.name, targets, body.load_inplace)
    return json_response((await catalog_of(http, name)).describe(name))


@admin.post("/v1/unload_lora_adapter", **documented(UnloadBody, Unloaded))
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
