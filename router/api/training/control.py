"""vLLM's routes to pause, resume, abort, sleep and wake. They act on every model by default."""

import asyncio
from typing import Any, Literal, get_args

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....configs.api import Many
from ....workers.common.protocol.control import SLEEP_PARTS, PauseMode
from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.model import GeneratingModel
from ...frontend.options.validation import Strict, shown
from ..admin.operations import operations_of
from ..context import context_of
from ..openapi import documented
from ..server.body import read_optional_body
from ..server.responses import json_response
from .operations import Control, control_of

router = APIRouter()

_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


class AbortBody(Strict):
    request_ids: Many[str] | None = Field(
        None,
        description="The `id`s of the replies, or the clients' `request_id`s. By default, all.",
    )


class Aborted(BaseModel):
    status: Literal["aborted"]
    aborted: int


@router.post("/pause")
async def pause(http: HttpRequest) -> Response:
    """Hold new requests back. `mode` says whether running ones `abort`, `wait` or `keep`."""
    controls = controls_of(http, "mode", "clear_cache")
    mode = _mode(http)
    clear_cache = _SWITCHES[_choice(http, "clear_cache", [*_SWITCHES])]
    await asyncio.gather(*(control.pause(mode) for control in controls))
    for control in controls:
        if clear_cache and control.has_workers:
            await operations_of(http).reset_cache(control.model.name, None)
    return json_response({"status": "paused"})


@router.post("/resume")
async def resume(http: HttpRequest) -> Response:
    """End a pause."""
    await asyncio.gather(*(control.resume() for control in controls_of(http)))
    return json_response({"status": "resumed"})


@router.get("/is_paused")
async def is_paused(http: HttpRequest) -> Response:
    """Return whether requests are being held back, by a pause or by sleep."""
    states = [await control.latest() for control in controls_of(http)]
    return json_response({"is_paused": any(state.holds_requests for state in states)})


@router.post("/abort_requests", **documented(AbortBody, Aborted, body_required=False))
async def abort_requests(http: HttpRequest) -> Response:
    """End requests with the tokens that they have, and the finish reason `abort`."""
    controls = controls_of(http)
    ids = (await read_optional_body(http, AbortBody)).request_ids or None
    counts = await asyncio.gather(*(control.abort(ids) for control in controls))
    return json_response({"status": "aborted", "aborted": sum(counts)})


@router.post("/sleep")
async def sleep(http: HttpRequest) -> Response:
    """Pause. From `level` 1 also free the KV cache, and at level 2 the weights too."""
    controls = controls_of(http, "level", "mode")
    level = int(_choice(http, "level", ["1", "0", "2"]))
    mode = _mode(http)
    await asyncio.gather(*(control.sleep(level, mode) for control in controls))
    return json_response({"status": "sleeping", "level": level})


@router.post("/wake_up")
async def wake_up(http: HttpRequest) -> Response:
    """Wake the parts that `tags` names, or all. Requests run once every part is awake."""
    controls = controls_of(http, "tags")
    tags = http.query_params.getlist("tags")
    for tag in tags:
        if tag not in (*SLEEP_PARTS, "scheduling"):
            raise InvalidRequest(f"tags has {shown(tag)}; use {' or '.join(SLEEP_PARTS)}.", "tags")
    if len(controls) == 1:  # An on-demand model starts. All of them at once might not fit.
        controls = [control_of(await context_of(http).generating_model(controls[0].model.name))]
    await asyncio.gather(*(control.wake_up(tags or SLEEP_PARTS) for control in controls))
    status = "sleeping" if any(control.state.asleep for control in controls) else "awake"
    return json_response({"status": status, "tags": tags or None})


@router.get("/is_sleeping")
async def is_sleeping(http: HttpRequest) -> Response:
    """Return whether any part has yet to be woken."""
    states = [await control.latest() for control in controls_of(http)]
    return json_response({"is_sleeping": any(state.asleep for state in states)})


def controls_of(http: HttpRequest, *parameters: str) -> list[Control]:
    """Return the control of the model that the URL names, or else those of all models in order.

    The URL may have only `model` and `parameters`, since a misspelt one would act on more.
    """
    for name in http.query_params:
        if name not in ("model", *parameters):
            known = ", ".join(("model", *parameters))
            raise InvalidRequest(
                f"The URL has the parameter {shown(name)}; use {known}.", name[:80]
            )
    catalog = context_of(http).catalog
    wanted = http.query_params.get("model")
    models = [catalog.find(wanted, GeneratingModel)]
    if wanted is None:
        names = [name for name in catalog.names if catalog.is_kind(name, GeneratingModel)]
        models += [catalog.find(name, GeneratingModel) for name in names]
    return list(dict.fromkeys(map(control_of, models)))


def _mode(http: HttpRequest) -> Any:
    return _choice(http, "mode", [*get_args(PauseMode)])


def _choice(http: HttpRequest, name: str, allowed: list[str]) -> str:
    """Return a parameter of the URL, whose default is the first allowed value."""
    value = http.query_params.get(name, allowed[0]).lower()
    if value not in allowed:
        raise InvalidRequest(f"{name} is {shown(value)}; use {', '.join(allowed)}.", name)
    return value
