"""The admin routes that list, load and unload models."""

from typing import Any, Literal, Protocol

from fastapi import APIRouter
from pydantic import BaseModel, Field, create_model
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....configs.encoder import EncoderSettings
from ....configs.settings import ModelSettings
from ...frontend.options.validation import Strict
from ..context import context_of
from ..openapi import documented
from ..server.body import read_optional_body
from ..server.responses import json_response
from ..tenants.auth import has_admin_key

router = APIRouter()


class ModelChanges(Protocol):
    """What these routes ask of the router's model table."""

    async def describe(self) -> list[dict[str, Any]]:
        """Return the state of every model."""

    async def load(self, given: dict[str, Any], kind: str | None, trusted: bool) -> dict[str, Any]:
        """Add or replace a model, and return its state once it serves."""

    async def unload(self, name: str) -> None:
        """Remove a model."""

    def check_update(self, folder: str, trusted: bool) -> None:
        """Raise `Forbidden` unless a weight update may read this folder."""


class _Entry(Strict):
    model: str = Field(description="A hub name, a folder, a GGUF file or `REPO:TYPE`.")
    kind: Literal["model", "encoder"] | None = Field(
        None, description="Whether it generates or encodes. By default its keys and files decide."
    )


# The body is a config entry. Its values are validated later, once its kind is known.
_OTHER_KEYS: dict[str, Any] = {
    name: (Any, Field(None, description=field.description))
    for name, field in (EncoderSettings.model_fields | ModelSettings.model_fields).items()
    if name != "model"
}
LoadModelBody = create_model("LoadModelBody", __base__=_Entry, **_OTHER_KEYS)


class UnloadModelBody(Strict):
    model: str = Field(description="The model's served name.")


class ModelState(BaseModel):
    id: str
    model: str
    kind: Literal["model", "encoder"]
    state: Literal["loading", "ready", "sleeping", "waiting", "starting", "stopping", "unloading"]
    version: str | None
    workers: int
    on_demand: bool
    memory_gb: float | None
    source: Literal["config", "api"]
    error: str | None


class ModelStates(BaseModel):
    object: Literal["list"]
    data: list[ModelState]


class Loaded(ModelState):
    success: Literal[True]


class Removed(BaseModel):
    id: str
    success: Literal[True]


@router.get("/models", response_model=ModelStates)
async def model_states(http: HttpRequest) -> Response:
    """List the models and encoders, each with its state and version. This wakes none."""
    return json_response({"object": "list", "data": await _changes_of(http).describe()})


@router.post("/models/load", **documented(LoadModelBody, Loaded))
async def load_model(http: HttpRequest) -> Response:
    """Add a model, or replace the one of its served name. Once this returns, it serves."""
    body = await read_optional_body(http, LoadModelBody)
    given = body.model_dump(exclude={"kind"}, exclude_unset=True)
    state = await _changes_of(http).load(given, body.kind, _is_trusted(http))
    return json_response(state | {"success": True})


@router.post("/models/unload", **documented(UnloadModelBody, Removed))
async def unload_model(http: HttpRequest) -> Response:
    """Remove a model. Its running requests finish, and new ones get a 404."""
    body = await read_optional_body(http, UnloadModelBody)
    await _changes_of(http).unload(body.model)
    return json_response({"id": body.model, "success": True})


def check_update_folder(http: HttpRequest, folder: str) -> None:
    """Refuse a weight update from a folder that this caller could not load a model from."""
    _changes_of(http).check_update(folder, _is_trusted(http))


def _is_trusted(http: HttpRequest) -> bool:
    return has_admin_key(http) or not context_of(http).settings.access.open_admin_routes


def _changes_of(http: HttpRequest) -> ModelChanges:
    return http.app.state.model_changes
