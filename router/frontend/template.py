"""From messages to a prompt's text, through the model's chat template in transformers' sandbox."""

import inspect
import re
from contextlib import suppress
from typing import Any

import orjson
from jinja2 import TemplateSyntaxError

from ...workers.protocol.errors import InvalidRequest
from .conversation import IMAGE_MARK, Conversation, Message, PastCall, Tool, text_of
from .formats.prompting import Turn, as_plain_turns, instructions, one_call_a_turn
from .formats.tools import FALLBACK, FORMATS, format_of

_PROBE = "probe_4f1c"
_QUESTION = {"role": "user", "content": "?"}


class ChatTemplate:
    """Templates differ in what they accept, so each is tried out once."""

    def __init__(self, pretrained: Any, tool_format: str) -> None:
        self._apply = pretrained.apply_chat_template
        self._reserved = {"messages", *inspect.signature(self._apply).parameters}
        source = pretrained.chat_template or ""
        self._source = "".join(source.values()) if isinstance(source, dict) else source
        self._needs_parts = False  # for the probe on the next line
        self._needs_parts = not self._shows([{"role": "user", "content": _PROBE}])
        self._has_system = self._shows([{"role": "system", "content": _PROBE}, _QUESTION])
        known = format_of(self._source) if tool_format == "auto" else FORMATS[tool_format]
        function = {"name": _PROBE, "description": "", "parameters": {"properties": {}}}
        tools = [{"type": "function", "function": function}]
        self._has_tools = known is not None and self._shows([_QUESTION], tools=tools)
        self.tool_format = known or FALLBACK
        self.mentions_thinking = "think>" in self._source

    def render(
        self, conversation: Conversation, variables: dict[str, Any], with_tools: bool = True
    ) -> str:
        if not self._source:
            raise InvalidRequest(
                "This model has no chat template; use /v1/completions, or have the operator set "
                "requests.chat_template.",
                "messages",
            )
        if reserved := sorted(self._reserved & variables.keys()):
            raise InvalidRequest(
                f"chat_template_kwargs may not set {reserved[0]}; it takes only the template's "
                "own variables.",
                "chat_template_kwargs",
            )
        described = [_described(tool) for tool in conversation.tools or ()] if with_tools else []
        continues = conversation.open_text() is not None
        try:
            return self._render(
                self._adapted(list(map(_turn, conversation.messages)), described),
                tools=described if described and self._has_tools else None,
                add_generation_prompt=not continues
                and conversation.add_generation_prompt is not False,
                continue_final_message=continues,
                **variables,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidRequest(
                f"The model's chat template refused the messages: {str(error)[:500]}", "messages"
            ) from None

    def _adapted(self, turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
        if not self._has_tools:
            turns = as_plain_turns(turns, self.tool_format)
            if tools:
                turns = self._instructed(turns, instructions(tools, self.tool_format))
        elif self.tool_format.one_call_a_turn:
            turns = one_call_a_turn(turns)
        return turns

    def _instructed(self, turns: list[Turn], text: str) -> list[Turn]:
        first, *rest = turns
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if self._has_system:
            return [{"role": "system", "content": text}, *turns]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]

    def _render(self, turns: list[Turn], **options: Any) -> str:
        turns = [
            turn | {"content": _parts(turn["content"])}
            if self._needs_parts or IMAGE_MARK in turn["content"]
            else turn
            for turn in turns
        ]
        return self._apply(turns, tokenize=False, **options)

    def _shows(self, turns: list[Turn], **options: Any) -> bool:
        try:
            return _PROBE in self._render(turns, **options)
        except TemplateSyntaxError as error:
            raise ValueError(f"The chat_template is not valid Jinja: {error}") from None
        except Exception:
            return False


def _turn(message: Message) -> Turn:
    turn = message.model_dump(exclude_none=True, exclude={"content", "tool_calls"})
    turn["content"] = text_of(message.content)
    if message.role == "developer":
        turn["role"] = "system"
    if message.tool_calls:
        turn["tool_calls"] = [_call(call) for call in message.tool_calls]
    return turn


def _parts(content: str) -> list[dict[str, str]]:
    """The mark stays behind each image, and the line breaks that `text_of` put round it go."""
    first, *rest = re.split(f"\n?{IMAGE_MARK}\n?", content)
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": IMAGE_MARK + text}]
    return parts


def _call(call: PastCall) -> dict[str, Any]:
    """Templates expect arguments as an object. A call that was cut short stays a string."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(orjson.JSONDecodeError):
            arguments = orjson.loads(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}


def _described(tool: Tool) -> dict[str, Any]:
    return tool.model_dump(exclude_none=True, exclude={"function": {"strict"}})
