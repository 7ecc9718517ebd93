"""POST /v1/chat/completions"""

from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....configs.api import Many, TokenBudget
from ...frontend.conversation import Conversation, Message, Tool, ToolChoice
from ...frontend.events import CallArguments, CallStart, Choice, Reasoning, Text
from ...frontend.generation import Generation
from ...frontend.model import GeneratingModel
from ..openapi import documented
from ..transport import unless_disconnected
from .bodies import Bookkeeping, GenerationBody, given_as, read_generation
from .logprobs import chat_logprobs
from .reply import Reply
from .shapes import ChatCompletion

router = APIRouter()


class ChatBody(GenerationBody):
    id_prefix = "chatcmpl"

    messages: Many[Message] = Field(min_length=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    tools: Many[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = Field(None, description="`none` turns thinking off.")
    thinking_token_budget: TokenBudget | None = Field(None, description="The most reasoning.")
    modalities: Many[Literal["text"]] | None = None
    verbosity: Bookkeeping = None


@router.post("/v1/chat/completions", **documented(ChatBody, ChatCompletion, streams=True))
async def create_chat_completion(http: HttpRequest) -> Response:
    body, model, caller = await read_generation(http, ChatBody)
    work = model.chat(given_as(Conversation, body), body.as_options(), caller)
    if model.vision:  # fetching images may take long
        work = unless_disconnected(http, work)
    return ChatReply(model, await work, bool(body.stream))


class ChatReply(Reply):
    def __init__(self, model: GeneratingModel, generation: Generation, streams: bool) -> None:
        object = "chat.completion.chunk" if streams else "chat.completion"
        super().__init__(model, generation, streams, object)
        self._unsent = {at: {"role": "assistant", "content": ""} for at in range(generation.n)}
        if self._token_ids:
            self._opening = {"prompt_token_ids": generation.prompts[0].token_ids}

    def _fields(self, choice: Choice) -> dict[str, Any] | None:
        message: dict[str, Any] = self._unsent.pop(choice.index, {})
        finish = logprobs = None
        for event in choice.events:
            if isinstance(event, Text):
                message["content"] = message.get("content", "") + event.text
            elif isinstance(event, Reasoning):
                message["reasoning_content"] = message.get("reasoning_content", "") + event.text
            elif isinstance(event, (CallStart, CallArguments)):
                _add_to_calls(message.setdefault("tool_calls", []), event)
            else:
                finish = event.reason
        if not (message or finish or self._logprobs or self._token_ids):
            return None
        if self._logprobs:
            logprobs = chat_logprobs(self._tokenizer, choice.token_ids, choice.logprobs or ())
        if self._streams:
            return {"delta": message, "logprobs": logprobs, "finish_reason": finish}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return {"message": message, "logprobs": logprobs, "finish_reason": finish}


def _add_to_calls(calls: list[dict[str, Any]], event: CallStart | CallArguments) -> None:
    """A chunk has at most one entry for each call."""
    if isinstance(event, CallStart):
        function = {"name": event.name, "arguments": ""}
        calls.append(
            {"index": event.index, "id": event.id, "type": "function", "function": function}
        )
    elif calls:
        calls[-1]["function"]["arguments"] += event.text
    else:
        calls.append({"index": event.index, "function": {"arguments": event.text}})
