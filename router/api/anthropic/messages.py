"""POST /v1/messages and /v1/messages/count_tokens"""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ...frontend.conversation import Conversation, TextPart
from ...frontend.model import GeneratingModel
from ...frontend.options.options import Caller
from ..agents.bodies import check_no_compaction, renamed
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
    context_management: dict[str, Any] | None = None


class TokenCount(BaseModel):
    input_tokens: int
    context_management: dict[str, int] | None = None


@router.post(PATH, **documented(MessagesBody, OutputMessage, streams=True))
async def create_message(http: HttpRequest) -> Response:
    """Generate the assistant's next message."""
    body, model, caller = await read_generation(http, MessagesBody)
    conversation, names = await off_loop_if_large(http, _translate, body)
    with renamed(names):
        conversation, edits = await _edited(http, body, model, caller, conversation)
        generation = await chat(http, model, conversation, body.as_options(), caller)
    if body.context_management:
        thresholds = body.context_management.compaction_thresholds
        check_no_compaction(generation.usage.prompt_tokens, thresholds)
    options = ReplyOptions(
        bool(body.stream), body.include_reasoning is not False, not body.max_tokens
    )
    omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
    return MessageReply(model, generation, options, omits_thinking, edits)


@router.post(f"{PATH}/count_tokens", **documented(CountBody, TokenCount))
async def count_tokens(http: HttpRequest) -> Response:
    """Count the tokens of the prompt that /v1/messages would make, whether or not it fits."""
    body, model, caller = await read_generation(http, CountBody)
    conversation, names = await off_loop_if_large(http, _translate, body)
    with renamed(names):
        conversation, edits = await _edited(http, body, model, caller, conversation)
        tokens = await _count(http, body, model, caller, conversation)
    counts: dict[str, Any] = {"input_tokens": tokens}
    if edits is not None:
        cleared = sum(edit["cleared_input_tokens"] for edit in edits)
        counts["context_management"] = {"original_input_tokens": tokens + cleared}
    return json_response(counts)


async def _count(
    http: HttpRequest,
    body: CountBody,
    model: GeneratingModel,
    caller: Caller,
    conversation: Conversation,
) -> int:
    if conversation.tool_choice == "none":
        conversation = conversation.model_copy(update={"tools": None})
    work = model.tokenize_chat(conversation, body.as_options(), caller)
    return len(await unless_disconnected(http, work))


async def _edited(
    http: HttpRequest,
    body: CountBody,
    model: GeneratingModel,
    caller: Caller,
    conversation: Conversation,
) -> tuple[Conversation, list[dict[str, Any]] | None]:
    """Apply any `context_management`, and return the conversation with the edits that applied."""
    if body.context_management is None:
        return conversation, None
    count = partial(_count, http, body, model, caller)
    return await body.context_management.apply(
        conversation, count, partial(off_loop_if_large, http)
    )


def _translate(body: CountBody) -> tuple[Conversation, dict[str, str]]:
    """Return the conversation, and the client's names for its fields."""
    history = History()
    conversation = body.as_conversation(history)
    return conversation, history.image_names(conversation) | NAMES
