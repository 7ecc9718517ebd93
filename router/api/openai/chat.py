"""POST /v1/chat/completions"""

from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BeforeValidator, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ....configs.api import Many
from ....configs.images import ProcessorOptions
from ...frontend.conversation import Conversation, text_of, without_unreadable_parts
from ...frontend.events import CallArguments, CallStart, Choice, Reasoning, Text
from ...frontend.generation import Generation
from ...frontend.model import GeneratingModel
from ...frontend.options.options import Options, Verbosity
from ...frontend.options.unsupported import Unsupported
from ...frontend.options.validation import check_count
from ...frontend.tools.custom import custom_names
from ..generating import chat, given_as, read_generation
from ..openapi import documented
from .bodies import GenerationBody
from .chat_tools import CallWriter, ChatMessage, ChatTool, ChatToolChoice
from .logprobs import chat_logprobs
from .reply import ChoicesReply
from .schemas import ChatCompletion

router = APIRouter()


class ChatBody(GenerationBody):
    id_prefix = "chatcmpl-"

    messages: Annotated[
        Many[ChatMessage], Field(min_length=1), BeforeValidator(without_unreadable_parts)
    ]
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    tools: Many[ChatTool] | None = None
    tool_choice: ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = Field(None, description="`none` turns thinking off.")
    enable_thinking: bool | None = Field(None, description="This overrides `reasoning_effort`.")
    include_reasoning: bool | None = Field(
        None, description="If false, the reply leaves out the reasoning. The model still reasons."
    )
    add_generation_prompt: bool | None = Field(
        None, description="If true, the prompt opens the assistant's turn."
    )
    continue_final_message: bool | None = Field(
        None, description="If true, the answer continues the last message."
    )
    modalities: Many[Literal["text"]] | None = None
    echo: bool | None = Field(
        None, description="If true, the content starts with the last message, if an assistant's."
    )
    documents: Many[dict[str, str]] | None = Field(
        None, description="Documents for a chat template that shows them, such as Granite's."
    )
    return_prompt_text: bool | None = Field(
        None, description="If true, the reply has `prompt_text`, the prompt that the model saw."
    )
    verbosity: Verbosity | None = Field(
        None, description="The prompt asks for this length of answer."
    )
    chat_template: Annotated[
        Any, Unsupported("a template is a program, so only the operator may give one")
    ] = None
    mm_processor_kwargs: ProcessorOptions | None = None
    media_io_kwargs: Annotated[Any, Unsupported("images are decoded in one way")] = None

    def as_options(self, **translated: Any) -> Options:
        if self.documents:
            variables = self.chat_template_kwargs or {}
            translated["chat_template_kwargs"] = variables | {"documents": self.documents}
        if self.echo:
            translated["echo"] = False  # The option would report the whole prompt.
        return super().as_options(**translated)

    def echoed_text(self) -> str:
        """Return the text with which each choice's content starts."""
        last = self.messages[-1]
        return text_of(last.content) if self.echo and last.role == "assistant" else ""


@router.post("/v1/chat/completions", **documented(ChatBody, ChatCompletion, streams=True))
async def create_chat_completion(http: HttpRequest) -> Response:
    """Generate the assistant's next message in a chat."""
    body, model, caller = await read_generation(http, ChatBody)
    conversation = given_as(Conversation, body)
    generation = await chat(http, model, conversation, body.as_options(), caller)
    copies = len(body.echoed_text()) * generation.n
    check_count("echo", copies, caller.limits.body_bytes, "characters to repeat")
    prompt_text = None
    if body.return_prompt_text:
        tokens = list(generation.prompts[0].token_ids)
        prompt_text = await model.detokenize(tokens, caller.tenant.id)
    return ChatReply(model, generation, body, custom_names(conversation.tools), prompt_text)


class ChatReply(ChoicesReply):
    """The reply of /v1/chat/completions."""

    def __init__(
        self,
        model: GeneratingModel,
        generation: Generation,
        body: ChatBody,
        custom: set[str],
        prompt_text: str | None,
    ) -> None:
        streams = bool(body.stream)
        object = "chat.completion.chunk" if streams else "chat.completion"
        super().__init__(model, generation, streams, object)
        self._prompt_text = prompt_text
        self._first_prompt = generation.prompts[0]
        self._shows_reasoning = body.include_reasoning is not False
        echoed = body.echoed_text()
        # What each choice's first delta starts with, until that has been sent.
        self._unsent = {
            index: {"role": "assistant", "content": echoed} for index in range(generation.n)
        }
        self._calls = [CallWriter(custom) for _ in range(generation.n)]

    def _fields(self, choice: Choice) -> dict[str, Any] | None:
        if len(self._unsent) == len(self._calls):  # No choice has been written yet.
            self._opening = self._of_prompt(choice.prompt)
            if self._prompt_text is not None:
                if choice.prompt is not self._first_prompt:  # A tool's image has been left out.
                    self._prompt_text = self._tokenizer.decode(list(choice.prompt.token_ids))
                self._opening["prompt_text"] = self._prompt_text
        message: dict[str, Any] = self._unsent.pop(choice.index, {})
        finish = logprobs = None
        for event in choice.events:
            if isinstance(event, Text):
                message["content"] = message.get("content", "") + event.text
            elif isinstance(event, Reasoning):
                if self._shows_reasoning:
                    reasoning = message.get("reasoning", "") + event.text
                    message["reasoning"] = message["reasoning_content"] = reasoning
            elif isinstance(event, (CallStart, CallArguments)):
                self._calls[choice.index].add(message, event)
            else:
                finish = event.reason
                if finish not in ("length", "abort"):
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
