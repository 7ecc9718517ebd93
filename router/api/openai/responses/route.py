"""POST /v1/responses"""

from itertools import count
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from .....workers.common.protocol.errors import TooLong
from ....frontend.conversation import Conversation
from ....frontend.model import GeneratingModel
from ...admin.operations import operations_of
from ...agents.bodies import renamed
from ...agents.history import History
from ...generating import chat, read_generation
from ...openapi import documented
from ...server.body import off_loop_if_large
from ...server.responses import EVENT_HEADERS
from .body import NAMES, ResponseBody
from .reply import ResponseReply, failed, new_response, numbered
from .tools import Toolbox

router = APIRouter()


class InputTokensDetails(BaseModel):
    cached_tokens: int
    cache_write_tokens: Literal[0]


class OutputTokensDetails(BaseModel):
    reasoning_tokens: int


class ResponseUsage(BaseModel):
    input_tokens: int = Field(description="The prompt's tokens, cached ones included.")
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseObject(BaseModel):
    """A finished response. It also repeats the request's settings."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]] = Field(
        description="The answer's items, which a later `input` can repeat."
    )
    usage: ResponseUsage


@router.post("/v1/responses", **documented(ResponseBody, ResponseObject, streams=True))
async def create_response(http: HttpRequest) -> Response:
    """Generate a response to the items of `input`. Nothing is stored."""
    body, model, caller = await read_generation(http, ResponseBody)
    toolbox = Toolbox()
    conversation, names, echo = await off_loop_if_large(http, _translate, body, model, toolbox)
    response = new_response(caller.id, model.name, echo)
    try:
        with renamed(names):
            generation = await chat(http, model, conversation, body.as_options(), caller)
    except TooLong as error:
        if not (body.stream and http.headers.get("originator", "").startswith("codex")):
            raise
        # Older releases of Codex compact only when they read this in a stream.
        operations_of(http).refused(error.status)
        events = {"type": "response.created", "response": response}, failed(response, error)
        return Response(numbered(events, count()), headers=EVENT_HEADERS)
    return ResponseReply(generation, bool(body.stream), response, toolbox)


def _translate(
    body: ResponseBody, model: GeneratingModel, toolbox: Toolbox
) -> tuple[Conversation, dict[str, str], dict[str, Any]]:
    """Return the conversation, the client's names for its fields, and the fields to echo."""
    history = History(sees_images=model.vision is not None)
    conversation = body.as_conversation(history, toolbox)
    return conversation, history.image_names(conversation) | NAMES, body.echo()
