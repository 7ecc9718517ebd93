"""POST /v1/responses, and getting and deleting a stored response."""

from functools import partial
from itertools import count
from typing import Any

import orjson
from fastapi import APIRouter
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from .....workers.common.protocol.errors import InvalidRequest, NotFound, TooLong
from ...admin.operations import operations_of
from ...agents.bodies import check_no_compaction, renamed
from ...agents.history import History
from ...agents.reply import Json
from ...generating import chat, read_generation
from ...openapi import documented
from ...server.body import off_loop_if_large
from ...server.responses import EVENT_HEADERS, json_response
from .body import NAMES, ResponseBody
from .reply import ResponseReply, failed, new_response, numbered
from .schemas import DeletedResponse, ResponseObject
from .store import ResponseStore, StoredResponse, store_of
from .stored_input import StoredInput, not_found, read_stored_input
from .tools import Toolbox

router = APIRouter()


@router.post("/v1/responses", **documented(ResponseBody, ResponseObject, streams=True))
async def create_response(http: HttpRequest) -> Response:
    """Generate a response to the items of `input`, and store it unless `store` is false."""
    body, model, caller = await read_generation(http, ResponseBody)
    stored = await read_stored_input(http, body)
    store = store_of(http)
    stores = body.store and store.enabled
    request = await off_loop_if_large(http, _Translation, body, stored, stores)
    response = new_response(caller.id, model.name, request.echo)
    response |= {"previous_response_id": body.previous_response_id, "store": stores}
    try:
        with renamed(request.names):
            generation = await chat(http, model, request.conversation, request.options, caller)
    except TooLong as error:
        if not (body.stream and http.headers.get("originator", "").startswith("codex")):
            raise
        # Older releases of Codex compact only when they read this in a stream.
        operations_of(http).refused(error.status)
        events = {"type": "response.created", "response": response}, failed(response, error)
        return Response(numbered(events, count()), headers=EVENT_HEADERS)
    check_no_compaction(generation.usage.prompt_tokens, body.compaction_thresholds)
    keep = None
    if stores:
        store.start_sweeping()
        keep = partial(_keep, store, caller.tenant.id, request.history, request.echo)
    return ResponseReply(
        model, generation, body, response, request.toolbox, keep, len(request.history)
    )


@router.get("/v1/responses/{response_id}", response_model=ResponseObject)
async def get_response(http: HttpRequest, response_id: str, stream: str = "false") -> Response:
    """Return a stored response."""
    if stream.lower() != "false":
        raise InvalidRequest("stream is set, but a stored response is only sent whole.", "stream")
    store = store_of(http)
    found = await store.read(http.state.tenant.id, [response_id])
    if response_id not in found:
        raise NotFound(not_found(store, "Response with id", response_id), "response_id")
    return json_response(_whole(found[response_id]))


@router.delete("/v1/responses/{response_id}", response_model=DeletedResponse)
async def delete_response(http: HttpRequest, response_id: str) -> Response:
    """Delete a stored response. A later response that continued it keeps its items."""
    store = store_of(http)
    if not await store.delete(http.state.tenant.id, response_id):
        raise NotFound(not_found(store, "Response with id", response_id), "response_id")
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


def _whole(stored: StoredResponse) -> dict[str, Any]:
    output = list(map(orjson.Fragment, stored.output))
    return orjson.loads(stored.settings) | orjson.loads(stored.result) | {"output": output}


class _Translation:
    """All that is made from a request at a cost that grows with its size."""

    def __init__(self, body: ResponseBody, stored: StoredInput, stores: bool) -> None:
        history = History()
        self.toolbox = Toolbox()
        items = stored.whole_history(body)
        self.conversation, self.options = body.translate(items, history, self.toolbox)
        self.names = history.image_names(self.conversation) | NAMES  # the client's, for errors
        self.echo = body.echo()
        self.history = stored.to_store(body) if stores else ()


def _keep(
    store: ResponseStore, tenant: str, history: tuple[bytes, ...], echo: Json, response: Json
) -> bool:
    """Store a finished response, and return whether it fits."""
    result = {name: response[name] for name in response if name not in echo and name != "output"}
    output = tuple(map(_compact, response["output"]))
    stored = StoredResponse(_compact(echo), _compact(result), history, output)
    return store.put(tenant, response["id"], stored)


def _compact(value: Json) -> bytes:
    """Return JSON text in a buffer of its own size. orjson's has at least 1 KiB."""
    return bytes(memoryview(orjson.dumps(value)))
