"""An answer as a response, and as its events."""

import time
from collections.abc import Iterable, Iterator
from itertools import count

from .....workers.common.protocol.errors import RequestError
from ....frontend.generation import Generation
from ....frontend.tools.custom import InputReader
from ...agents.reply import BlockReply, ContentBlock, Json
from ...server.responses import named_event
from ..errors import error_body
from .tools import Toolbox

# For each type of item: its id's prefix, its events' name, and the field that they fill.
_ITEMS = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


def new_response(id: str, model: str, echo: Json) -> Json:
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
    """Codex retries a failure unless it knows the code to be final."""
    code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
    if error.status == 400:
        code = error_body(error)["error"]["code"] or code
    ending = {"status": "failed", "error": {"code": code, "message": error.message}}
    return {"type": "response.failed", "response": response | ending}


def numbered(events: Iterable[Json], numbers: Iterator[int]) -> bytes:
    return b"".join(named_event(event | {"sequence_number": next(numbers)}) for event in events)


class ResponseReply(BlockReply):
    def __init__(
        self, generation: Generation, streams: bool, response: Json, toolbox: Toolbox
    ) -> None:
        super().__init__(generation, streams)
        self._response, self._toolbox = response, toolbox
        self._numbers = count()
        self._done: list[Json] = []
        # Of the open item: its fixed fields, what its events share, and a custom call's text.
        self._item: Json = {}
        self._place: Json = {}
        self._reader = InputReader()
        self._input: list[str] = []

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
        item["id"] = f"{_ITEMS[item['type']][0]}_{self._generation.id[-32:]}{block.index:02}"
        self._place = {"item_id": item["id"], "output_index": block.index}
        self._reader, self._input = InputReader(), []
        added = item | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": added}
        if block.kind != "call":
            self._place["content_index"] = 0
            yield {"type": "response.content_part.added", **self._place, "part": _part(block)}

    def _grew(self, block: ContentBlock, text: str) -> Iterator[Json]:
        if "input" in self._item:
            self._input.append(text := self._reader.feed(text))
        if text:
            yield self._event("delta", "delta", text)

    def _closed(self, block: ContentBlock) -> Iterator[Json]:
        text, field = block.text, _ITEMS[self._item["type"]][2]
        if field == "input":
            if rest := "" if block.cut else self._reader.rest():
                yield self._event("delta", "delta", rest)
            text = "".join(self._input) + rest
        filled = {field: text} if block.kind == "call" else {"content": [_part(block)]}
        item = self._item | filled | {"status": "incomplete" if block.cut else "completed"}
        self._done.append(item)
        if field == "input" and block.cut:
            return  # Codex would run it, and no broken JSON shows that half a patch is missing
        yield self._event("done", field, text)
        if block.kind != "call":
            yield {"type": "response.content_part.done", **self._place, "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _waiting(self) -> Iterator[Json]:
        yield {"type": "response.in_progress", "response": self._response}  # comments do not count

    def _ended(self) -> Iterator[Json]:
        response = self._whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _failed(self, error: RequestError) -> Iterator[Json]:
        yield failed(self._response | {"output": self._done}, error)

    def _new_item(self, block: ContentBlock) -> Json:
        """Codex drops an item that lacks any field, even as it is added."""
        if block.kind == "text":
            return {"type": "message", "role": "assistant", "content": []}
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": []}
        name, namespace, is_custom = self._toolbox.address(block.name)
        kind = "custom_tool_call" if is_custom else "function_call"
        item = {"type": kind, "call_id": block.call_id, "name": name, _ITEMS[kind][2]: ""}
        return item | ({"namespace": namespace} if namespace else {})

    def _event(self, stage: str, field: str, text: str) -> Json:
        kind = self._item["type"]
        event = {"type": f"{_ITEMS[kind][1]}.{stage}", **self._place, field: text}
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
