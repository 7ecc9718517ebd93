"""POST /v1/chat/completions"""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from ...workers.protocol.errors import InvalidRequest
from ...workers.protocol.outputs import Delta, Prefill
from .calls import CallParser
from .checks import check_bound, check_count
from .job import Job
from .logprobs import chat_logprobs
from .openapi import documented
from .reasoning import ReasoningParser, Thinking
from .reply import Reply
from .responses import ChatCompletion
from .schemas import ChatBody
from .template import effort_variables
from .tools import ToolUse, tool_use
from .vision import Images, read_images

router = APIRouter()


@router.post("/v1/chat/completions", **documented(ChatBody, ChatCompletion, streams=True))
async def create_chat_completion(http: HttpRequest) -> Response:
    job = await Job.read(http, ChatBody, "chatcmpl")
    images = await read_images(http, job.model.vision, job.body.messages)
    return Reply(http, job, await asyncio.to_thread(Chat, job, images))


class Chat:
    def __init__(self, job: Job[ChatBody], images: Images) -> None:
        body, template = job.body, job.model.template
        check_count("tools", len(body.tools or ()), job.limits.tools)
        self._job, self._use = job, tool_use(body)
        text = template.render(body.messages, body.tools if self._use else None, _variables(job))
        self._thinking = Thinking.after(text) if job.model.thinks else Thinking.OVER
        prompt, media = images.prompt(text, partial(job.tokenize, field="messages", templated=True))
        self.requests = job.requests(
            [prompt],
            "messages",
            job.grammar().of_chat(body, self._thinking, self._use, template.tool_format),
            _logprobs(body, job.model.settings.bounds.logprobs),
            media=media,
        )

    def envelope(self) -> dict[str, Any]:
        return {"object": "chat.completion.chunk" if self._job.body.stream else "chat.completion"}

    def opening(self) -> dict[str, Any]:
        wanted = self._job.body.return_token_ids
        return {"prompt_token_ids": self.requests[0].prompt} if wanted else {}

    def writer(self, prompt: int, prefill: Prefill | None) -> "MessageWriter":
        return MessageWriter(self._job, self._thinking, self._use)


class MessageWriter:
    def __init__(self, job: Job[ChatBody], thinking: Thinking, use: ToolUse | None) -> None:
        self._body, self._tokenizer = job.body, job.model.tokenizer
        self._reasoning = None if thinking is Thinking.OVER else ReasoningParser(thinking)
        self._calls = use and CallParser(job.model.template.tool_format, use)
        self._unsent: dict[str, Any] = {"role": "assistant", "content": ""}

    def write(self, delta: Delta) -> dict[str, Any] | None:
        message, body = self._message(delta), self._body
        finish: str | None = delta.finish_reason
        if not (message or finish or body.logprobs or body.return_token_ids):
            return None
        if finish == "stop" and self._calls and self._calls.called:
            finish = "tool_calls"
        logprobs = None
        if body.logprobs:
            logprobs = chat_logprobs(self._tokenizer, delta.token_ids, delta.logprobs or ())
        if body.stream:
            return {"delta": message, "logprobs": logprobs, "finish_reason": finish}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return {"message": message, "logprobs": logprobs, "finish_reason": finish}

    def _message(self, delta: Delta) -> dict[str, Any]:
        message, self._unsent, text = self._unsent, {}, delta.text
        if self._reasoning:
            reasoning, text = self._reasoning.feed(text, last=delta.finish_reason is not None)
            if reasoning:
                message["reasoning_content"] = reasoning
        if self._calls:
            text, calls = self._calls.feed(text, delta.finish_reason)
            if calls:
                message["tool_calls"] = calls
        if text:
            message["content"] = text
        return message


def _variables(job: Job[ChatBody]) -> dict[str, Any]:
    variables = job.model.template_variables(job.body.chat_template_kwargs)
    effort = job.body.reasoning_effort
    return variables if effort is None else variables | effort_variables(effort)


def _logprobs(body: ChatBody, bound: int) -> int | None:
    count = body.top_logprobs or 0
    if count and not body.logprobs:
        raise InvalidRequest(f"top_logprobs is {count}, which needs logprobs true.", "top_logprobs")
    check_bound("top_logprobs", count, bound)
    return count if body.logprobs else None
