"""Formats an answer as a response object, or as its stream of events."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import NamedTuple

from .....workers.common.protocol.errors import RequestError
from ....frontend.events import Choice
from ....frontend.generation import Generation
from ....frontend.model import GeneratingModel
from ....frontend.tools.custom import InputReader
from ...agents.logprobs import TextTokens
from ...agents.reply import BlockReply, ContentBlock, Json
from ...server.responses import named_event
from ..errors import error_body
from ..logprobs import chat_logprobs
from .body import ResponseBody
from .built_in import BUILT_IN
from .tools import Toolbox

_INLINE_ITEMS = 256  # A response with a longer history is stored off the event loop.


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
        self,
        model: GeneratingModel,
        generation: Generation,
        body: ResponseBody,
        response: Json,
        toolbox: Toolbox,
        keep: Callable[[Json], bool] | None,
        history_items: int,
    ) -> None:
        """`keep` stores the response with its `history_items`, and returns whether it could."""
        super().__init__(generation, body.reply_options())
        self._model = model
        self._keep = keep
        self._history_items = history_items
        self._summarises = body.reasoning.wanted_summary is not None
        closer = model.dialect.block.closer if model.dialect.block else ""
        self._tokens = TextTokens(model.tokenizer, closer) if body.wants_logprobs else None
        self._response = response
        self._toolbox = toolbox
        self._numbers = count()
        self._done: list[Json] = []
        # The rest describe the open item.
        self._item: Json = {}  # its fixed fields
        self._position: Json = {}  # the ids and indexes that each of its events carries
        self._reader = InputReader()  # extracts a custom call's input from its JSON arguments
        self._input: list[str] = []  # that input so far
        self._logprobs: list[Json] = []  # of a message's text
        self._is_built_in = False  # Such a call has no deltas, and is sent once it is whole.

    def _is_large(self, choices: list[Choice]) -> bool:
        long_history = self._history_items > _INLINE_ITEMS
        return long_history or self._tokens is not None or super()._is_large(choices)

    def _received(self, choice: Choice) -> None:
        if self._tokens:
            self._tokens.add(choice)

    def _encoded(self, events: Iterable[Json]) -> bytes:
        return numbered(events, self._numbers)

    def _whole(self) -> Json:
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if self._finish == "length" and not self._reply_options.only_warms:
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        response = self._response | ending | {"output": self._done, "usage": self._usage()}
        response["store"] = self._keep is not None and self._keep(response)
        return response

    def _began(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._response}
        yield from self._waiting()

    def _opened(self, block: ContentBlock) -> Iterator[Json]:
        item = self._item = self._new_item(block)
        id_prefix = _ITEMS[item["type"]].id_prefix
        item["id"] = f"{id_prefix}_{self._response['id'][-32:]}{block.index:02}"
        self._position = {"item_id": item["id"], "output_index": block.index}
        self._reader = InputReader()
        self._input = []
        self._logprobs = []
        self._is_built_in = (
            block.kind == "call" and self._toolbox.address(block.name).kind == "built-in"
        )
        if self._is_built_in:
            return
        yield _item_event("added", block, item | {"status": "in_progress"})
        if self._tokens and block.kind == "text":
            self._tokens.pass_over_reasoning(self._generation.usage.reasoning_tokens)
        if block.kind != "call":
            self._position["content_index"] = 0
            yield {
                "type": "response.content_part.added",
                **self._position,
                "part": self._part(block),
            }
        if block.kind == "reasoning" and self._summarises:
            yield self._summary_event("part.added", part=_summary(block))

    def _grew(self, block: ContentBlock, text: str) -> Iterator[Json]:
        if "input" in self._item:
            text = self._reader.feed(text)
            self._input.append(text)
        if not text or self._is_built_in:
            return
        event = self._event("delta", "delta", text)
        if block.kind == "text":
            event["logprobs"] = self._logprobs_of(text)
            self._logprobs += event["logprobs"]
        yield event
        if block.kind == "reasoning" and self._summarises:
            yield self._summary_event("text.delta", delta=text)

    def _closed(self, block: ContentBlock) -> Iterator[Json]:
        if self._is_built_in:
            yield from self._built_in_call(block)
            return
        text = block.text
        field = _ITEMS[self._item["type"]].text_field
        if field == "input":
            rest = "" if block.cut else self._reader.rest()
            if rest:
                yield self._event("delta", "delta", rest)
            text = "".join(self._input) + rest
        filled: Json = {field: text} if block.kind == "call" else {"content": [self._part(block)]}
        if block.kind == "reasoning" and self._summarises:
            filled["summary"] = [_summary(block)]
        item = self._item | filled | {"status": "incomplete" if block.cut else "completed"}
        self._done.append(item)
        if field == "input" and block.cut:
            # Codex would run a call that is reported done, and a custom call has no broken JSON to
            # show that half of a patch is missing.
            return
        logprobs = {"logprobs": self._logprobs} if block.kind == "text" else {}
        yield self._event("done", field, text) | logprobs
        if block.kind != "call":
            yield {
                "type": "response.content_part.done",
                **self._position,
                "part": self._part(block),
            }
        if "summary" in filled:
            yield self._summary_event("text.done", text=text)
            yield self._summary_event("part.done", part=_summary(block))
        yield _item_event("done", block, item)

    def _built_in_call(self, block: ContentBlock) -> Iterator[Json]:
        """Send a call as its tool's own item. A call cut short is no item that a client runs."""
        fields = None if block.cut else BUILT_IN[block.name].item_fields(block.text)
        if fields is None:
            item = self._item | {"arguments": block.text, "status": "incomplete"}
        else:
            item = {"type": f"{block.name}_call", "id": self._item["id"], "call_id": block.call_id}
            item |= fields | {"status": "completed"}
            if block.name == "tool_search":
                item["execution"] = "client"
        self._done.append(item)
        yield _item_event("added", block, item | {"status": "in_progress"})
        if not block.cut:
            yield _item_event("done", block, item)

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
        name, namespace, tool_kind, is_async = self._toolbox.address(block.name)
        kind = "custom_tool_call" if tool_kind == "custom" else "function_call"
        item: Json = {
            "type": kind,
            "call_id": block.call_id,
            "name": name,
            _ITEMS[kind].text_field: "",
        }
        if is_async:
            item["async"] = True
        return item | ({"namespace": namespace} if namespace else {})

    def _event(self, stage: str, field: str, text: str) -> Json:
        kind = self._item["type"]
        return {"type": f"{_ITEMS[kind].event}.{stage}", **self._position, field: text}

    def _summary_event(self, stage: str, **fields: object) -> Json:
        position = {name: self._position[name] for name in ("item_id", "output_index")}
        return {
            "type": f"response.reasoning_summary_{stage}",
            **position,
            "summary_index": 0,
            **fields,
        }

    def _part(self, block: ContentBlock) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = list(self._logprobs)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _logprobs_of(self, text: str) -> list[Json]:
        if self._tokens is None:
            return []
        options = self._generation.options
        return chat_logprobs(self._model.tokenizer, options, *self._tokens.take(text))["content"]

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _summary(block: ContentBlock) -> Json:
    return {"type": "summary_text", "text": block.text}


def _item_event(stage: str, block: ContentBlock, item: Json) -> Json:
    return {"type": f"response.output_item.{stage}", "output_index": block.index, "item": item}
