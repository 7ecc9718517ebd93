"""Formats an answer as an Anthropic message, or as its stream of events."""

from collections.abc import Iterator
from contextlib import suppress

import pydantic_core

from ....workers.common.protocol.errors import RequestError
from ...frontend.generation import Generation
from ...frontend.json_text import read_json
from ...frontend.model import GeneratingModel
from ..agents.reply import BlockReply, ContentBlock, Json, ReplyOptions
from .errors import error_body
from .thinking import signature_of

# For each kind of block: the type of its deltas, and the field that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageReply(BlockReply):
    """The reply of /v1/messages."""

    def __init__(
        self,
        model: GeneratingModel,
        generation: Generation,
        options: ReplyOptions,
        omits_thinking: bool,
        applied_edits: list[Json] | None,
    ) -> None:
        super().__init__(generation, options)
        self._omits_thinking = omits_thinking
        self._model = model
        self._edits: Json = {}
        if applied_edits is not None:
            self._edits = {"context_management": {"applied_edits": applied_edits}}

    def _whole(self) -> Json:
        content = list(map(self._content, self._blocks))
        return self._message() | {"content": content} | self._stop() | self._edits

    def _began(self) -> Iterator[Json]:
        message = self._message()
        message["usage"]["output_tokens"] = 0
        yield {"type": "message_start", "message": message}

    def _opened(self, block: ContentBlock) -> Iterator[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _grew(self, block: ContentBlock, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        if not (block.kind == "reasoning" and self._omits_thinking):
            yield _delta(block, {"type": kind, field: text})

    def _closed(self, block: ContentBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            signature = signature_of(block.text, self._omits_thinking)
            yield _delta(block, {"type": "signature_delta", "signature": signature})
        yield {"type": "content_block_stop", "index": block.index}

    def _waiting(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def _ended(self) -> Iterator[Json]:
        yield {
            "type": "message_delta",
            "delta": self._stop(),
            "usage": self._usage(),
            **self._edits,
        }
        yield {"type": "message_stop"}

    def _failed(self, error: RequestError) -> Iterator[Json]:
        yield error_body(error)

    def _own_headers(self) -> dict[str, str]:
        return super()._own_headers() | {"request-id": self._generation.id}

    def _message(self) -> Json:
        return {
            "id": self._generation.id,
            "type": "message",
            "role": "assistant",
            "model": self._model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _content(self, block: ContentBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown = "" if self._omits_thinking else block.text
            signature = signature_of(block.text, self._omits_thinking)
            return {"type": "thinking", "thinking": shown, "signature": signature}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }

    def _stop(self) -> Json:
        assert self._finish
        sequence = self._stop_string if self._finish == "stop" else None
        reason = "stop_sequence" if sequence else _STOP_REASONS[self._finish]
        return {"stop_reason": reason, "stop_sequence": sequence}


def _delta(block: ContentBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input(call: ContentBlock) -> Json:
    """Parse a call's arguments.

    If the call was cut short, keep those that are complete, as the SDKs do when they read a stream.
    """
    arguments = None
    try:
        arguments = read_json(call.text.encode())
    except ValueError:
        with suppress(ValueError):
            arguments = pydantic_core.from_json(call.text, allow_partial=True, allow_inf_nan=False)
    return arguments if isinstance(arguments, dict) else {}
