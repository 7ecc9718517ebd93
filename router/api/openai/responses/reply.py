"""Formats an answer as a response object, or as its stream of events."""

import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from .....workers.common.protocol.errors import RequestError
from ....frontend.generation import Generation
from ....frontend.tools.custom import InputReader
from ...agents.reply import BlockReply, ContentBlock, Json
from ...server.responses import named_event
from ..errors import error_body
from .tools import Toolbox


class _ItemNames(NamedTuple):
    """The names that the protocol uses for one type of output item."""

    id_prefix: str
    event: str
    text_field: str


_ITEMS = {
    "message": _ItemNames("msg", "response.output_text", "text"),
    "reasoning": _ItemNames("rs", "response.reasoning_text", "text"),
    "function_call": _ItemNames("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": _ItemNames("ctc", "response.custom_tool_call_input", "input"),
}


def new_response(id: str, model: str, echo: Json) -> Json:
    """Return a response object that is in progress and has no output yet."""
    return echo | {
        "id": id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }


def failed(response: Json, error: RequestError) -> Json:
    """Return the `response.failed` event. Codex retries unless it knows the code to be final."""
    code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
    if error.status == 400:
        code = error_body(error)["error"]["code"] or code
    ending = {"status": "failed", "error": {"code": code, "message": error.message}}
    return {"type": "response.failed", "response": response | ending}


def numbered(events: Iterable[Json], numbers: Iterator[int]) -> bytes:
    """Encode events, each with the next of `numbers` as its sequence number."""
    return b"".join(named_event(event | {"sequence_number": next(numbers)}) for event in events)


class ResponseReply(BlockReply):
    """The reply of /v1/responses."""

    def __init__(
        self, generation: Generation, streams: bool, response: Json, toolbox: Toolbox
    ) -> None:
        super().__init__(generation, streams)
        self._response = response
        self._toolbox = toolbox
        self._numbers = count()
        self._done: list[Json] = []
        # The rest describe the open item.
        self._item: Json = {}  # its fixed fields
        self._position: Json = {}  # the ids and indexes that each of its events carries
        self._reader = InputReader()  # extracts a custom call's input from its JSON arguments
        self._input: list[str] = []  # that input so far

    def _encoded(self, events: Iterable[Json]) -> bytes:
        return numbered(events, self._numbers)

    def _whole(self) -> Json:
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if self._finish == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._response | ending | {"output": self._done, "usage": self._usage()}

    def _began(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._response}
        yield from self._waiting()

    def _opened(self, block: ContentBlock) -> Iterator[Json]:
        item = self._item = self._new_item(block)
        id_prefix = _ITEMS[item["type"]].id_prefix
        item["id"] = f"{id_prefix}_{self._generation.id[-32:]}{block.index:02}"
        self._position = {"item_id": item["id"], "output_index": block.index}
        self._reader = InputReader()
        self._input = []
        added = item | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": added}
        if block.kind != "call":
            self._position["content_index"] = 0
            yield {"type": "response.content_part.added", **self._position, "part": _part(block)}

    def _grew(self, block: ContentBlock, text: str) -> Iterator[Json]:
        if "input" in self._item:
            text = self._reader.feed(text)
            self._input.append(text)
        if text:
            yield self._event("delta", "delta", text)

    def _closed(self, block: ContentBlock) -> Iterator[Json]:
        text = block.text
        field = _ITEMS[self._item["type"]].text_field
        if field == "input":
            rest = "" if block.cut else self._reader.rest()
            if rest:
                yield self._event("delta", "delta", rest)
            text = "".join(self._input) + rest
        filled = {field: text} if block.kind == "call" else {"content": [_part(block)]}
        item = self._item | filled | {"status": "incomplete" if block.cut else "completed"}
        self._done.append(item)
        if field == "input" and block.cut:
            # Codex would run a call that is reported done, and a custom call has no broken JSON to
            # show that half of a patch is missing.
            return
        yield self._event("done", field, text)
        if block.kind != "call":
            yield {"type": "response.content_part.done", **self._position, "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _waiting(self) -> Iterator[Json]:
        # An SSE comment would not reset the client's idle timer, so this is a real event.
        yield {"type": "response.in_progress", "response": self._response}

    def _ended(self) -> Iterator[Json]:
        response = self._whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _failed(self, error: RequestError) -> Iterator[Json]:
        yield failed(self._response | {"output": self._done}, error)

    def _new_item(self, block: ContentBlock) -> Json:
        """Return an empty item with all its fields, since Codex drops one that lacks any."""
        if block.kind == "text":
            return {"type": "message", "role": "assistant", "content": []}
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": []}
        name, namespace, is_custom = self._toolbox.address(block.name)
        kind = "custom_tool_call" if is_custom else "function_call"
        item = {"type": kind, "call_id": block.call_id, "name": name, _ITEMS[kind].text_field: ""}
        return item | ({"namespace": namespace} if namespace else {})

    def _event(self, stage: str, field: str, text: str) -> Json:
        kind = self._item["type"]
        event = {"type": f"{_ITEMS[kind].event}.{stage}", **self._position, field: text}
        return event | {"logprobs": []} if kind == "message" else event

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _part(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
