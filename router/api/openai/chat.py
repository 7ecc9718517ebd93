"""POST /v1/chat/completions"""

from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....configs.api import Many, TokenBudget
from ...frontend.conversation import Conversation
from ...frontend.events import CallArguments, CallStart, Choice, Reasoning, Text
from ...frontend.generation import Generation
from ...frontend.model import GeneratingModel
from ...frontend.tools.custom import custom_names
from ..generating import chat, given_as, read_generation
from ..openapi import documented
from .bodies import Bookkeeping, GenerationBody
from .chat_tools import CallWriter, ChatMessage, ChatTool, ChatToolChoice
from .logprobs import chat_logprobs
from .reply import ChoicesReply
from .schemas import ChatCompletion

router = APIRouter()


class ChatBody(GenerationBody):
    id_prefix = "chatcmpl-"

    messages: Many[ChatMessage] = Field(min_length=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    tools: Many[ChatTool] | None = None
    tool_choice: ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = Field(None, description="`none` turns thinking off.")
    enable_thinking: bool | None = Field(None, description="This overrides `reasoning_effort`.")
    thinking_token_budget: TokenBudget | None = Field(
        None, description="The most tokens to spend on reasoning."
    )
    add_generation_prompt: bool | None = Field(
        None, description="If true, the prompt opens the assistant's turn."
    )
    continue_final_message: bool | None = Field(
        None, description="If true, the answer continues the last message."
    )
    modalities: Many[Literal["text"]] | None = None
    verbosity: Bookkeeping = None


@router.post("/v1/chat/completions", **documented(ChatBody, ChatCompletion, streams=True))
async def create_chat_completion(http: HttpRequest) -> Response:
    """Generate the assistant's next message in a chat."""
    body, model, caller = await read_generation(http, ChatBody)
    conversation = given_as(Conversation, body)
    generation = await chat(http, model, conversation, body.as_options(), caller)
    return ChatReply(model, generation, bool(body.stream), custom_names(conversation.tools))


class ChatReply(ChoicesReply):
    """The reply of /v1/chat/completions."""

    def __init__(
        self, model: GeneratingModel, generation: Generation, streams: bool, custom: set[str]
    ) -> None:
        object = "chat.completion.chunk" if streams else "chat.completion"
        super().__init__(model, generation, streams, object)
        # What each choice's first delta starts with, until that has been sent.
        self._unsent = {
            index: {"role": "assistant", "content": ""} for index in range(generation.n)
        }
        self._calls = [CallWriter(custom) for _ in range(generation.n)]

    def _fields(self, choice: Choice) -> dict[str, Any] | None:
        if len(self._unsent) == len(self._calls):  # No choice has been written yet.
            self._opening = self._of_prompt(choice.prompt)
        message: dict[str, Any] = self._unsent.pop(choice.index, {})
        finish = logprobs = None
        for event in choice.events:
            if isinstance(event, Text):
                message["content"] = message.get("content", "") + event.text
            elif isinstance(event, Reasoning):
                message["reasoning_content"] = message.get("reasoning_content", "") + event.text
            elif isinstance(event, (CallStart, CallArguments)):
                self._calls[choice.index].add(message, event)
            else:
                finish = event.reason
                if finish != "length":
                    self._calls[choice.index].end(message)
        if not (message or finish or self._logprobs or self._token_ids):
            return None
        if self._logprobs:
            logprobs = chat_logprobs(
                self._tokenizer, self._options, choice.token_ids, choice.logprobs or ()
            )
        if self._streams:
            return {"delta": message, "logprobs": logprobs, "finish_reason": finish}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return {"message": message, "logprobs": logprobs, "finish_reason": finish}
