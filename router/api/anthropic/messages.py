"""POST /v1/messages and /v1/messages/count_tokens"""

from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ...frontend.conversation import Conversation, TextPart
from ..agents.bodies import renamed
from ..agents.history import History
from ..agents.reply import ReplyOptions
from ..generating import chat, read_generation
from ..openapi import documented
from ..server.body import off_loop_if_large
from ..server.responses import json_response, unless_disconnected
from .bodies import NAMES, CountBody, MessagesBody
from .errors import ERRORS
from .history import ThinkingBlock, ToolUseBlock
from .reply import MessageReply

PATH = "/v1/messages"

router = APIRouter(responses=ERRORS)


class ThinkingTokens(BaseModel):
    thinking_tokens: int


class MessageUsage(BaseModel):
    input_tokens: int = Field(description="The prompt's tokens that were not cached.")
    cache_read_input_tokens: int
    cache_creation_input_tokens: Literal[0]
    output_tokens: int
    output_tokens_details: ThinkingTokens


class OutputMessage(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Annotated[TextPart | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]]
    stop_reason: Literal["end_turn", "tool_use", "max_tokens", "stop_sequence"]
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(BaseModel):
    input_tokens: int


@router.post(PATH, **documented(MessagesBody, OutputMessage, streams=True))
async def create_message(http: HttpRequest) -> Response:
    """Generate the assistant's next message."""
    body, model, caller = await read_generation(http, MessagesBody)
    conversation, names = await off_loop_if_large(http, _translate, body)
    with renamed(names):
        generation = await chat(http, model, conversation, body.as_options(), caller)
    options = ReplyOptions(
        bool(body.stream), body.include_reasoning is not False, not body.max_tokens
    )
    omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
    return MessageReply(model, generation, options, omits_thinking)


@router.post(f"{PATH}/count_tokens", **documented(CountBody, TokenCount))
async def count_tokens(http: HttpRequest) -> Response:
    """Count the tokens of the prompt that /v1/messages would make, whether or not it fits."""
    body, model, caller = await read_generation(http, CountBody)
    conversation, names = await off_loop_if_large(http, _translate, body)
    if conversation.tool_choice == "none":
        conversation.tools = None
    with renamed(names):
        work = model.tokenize_chat(conversation, body.as_options(), caller)
        return json_response({"input_tokens": len(await unless_disconnected(http, work))})


def _translate(body: CountBody) -> tuple[Conversation, dict[str, str]]:
    """Return the conversation, and the client's names for its fields."""
    history = History()
    conversation = body.as_conversation(history)
    return conversation, history.image_names(conversation) | NAMES
