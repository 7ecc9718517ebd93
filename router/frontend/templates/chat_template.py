"""From messages to a prompt's text, through the model's chat template in transformers' sandbox."""

import inspect
import math
import re
from contextlib import suppress
from datetime import date
from typing import Any

import orjson
from jinja2 import TemplateSyntaxError

from ....workers.common.control_tokens import unmarked
from ....workers.common.protocol.errors import InvalidRequest
from ..conversation import IMAGE_MARK, Conversation, Message, PastCall, Tool, text_of
from ..json_text import read_json
from ..tools.formats import FALLBACK, FORMATS, format_of
from ..tools.values import dumped
from . import history
from .inputs import InputMarkers, RequestMarker
from .source_edits import edited
from .time_limit import TooSlow, cpu_limit, watched
from .tool_prompts import Turn, instructions, results_as_user_turns, with_calls_as_text

_PROBE, _ID = "probe_4f1c", "probe4f1c"
_QUESTION, _REPLY = {"role": "user", "content": "?"}, {"role": "assistant", "content": "probe_0"}
_SYSTEM = {"role": "system", "content": _PROBE}
_FUNCTION = {"name": _PROBE, "description": "", "parameters": {"properties": {}}}
_CALL = {"id": _ID, "type": "function", "function": {"name": _PROBE, "arguments": {"a": _PROBE}}}
_CALLS: Turn = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Turn = {"role": "tool", "name": "f", "content": "3", "tool_call_id": "123456789"}


class ChatTemplate:
    """Templates differ in what they accept, so each is tried out once."""

    def __init__(
        self,
        pretrained: Any,
        tool_format: str,
        today: date | None = None,
        parse_control_tokens: bool = False,
        own_variables: dict[str, Any] | None = None,
    ) -> None:
        """`own_variables` are the operator's, and may spell control tokens as the template does."""
        self._own_variables = own_variables or {}
        self._apply, self._choose = pretrained.apply_chat_template, pretrained.get_chat_template
        self._reserved = {"messages", *inspect.signature(self._apply).parameters}
        if isinstance(given := pretrained.chat_template, dict):
            pretrained.chat_template = {name: edited(each, today) for name, each in given.items()}
        elif given:
            pretrained.chat_template = edited(given, today)
        self.source = "".join(given.values()) if isinstance(given, dict) else given or ""
        known = format_of(self.source) if tool_format == "auto" else tool_format
        self.tool_format = FORMATS[known or FALLBACK]
        self._needs_parts = self._thinks_in_parts = False  # for the probes
        self._no_tools: list[Any] | None = None
        asked = [{"role": "user", "content": _PROBE}]
        if not self._probe(asked):  # it may loop over its tools without looking for any
            self._no_tools = []
            self._no_tools = [] if self._probe(asked) else None
        self._needs_parts = _PROBE not in self._probe(asked)
        self._has_system = _PROBE in self._probe([_SYSTEM, _QUESTION])
        late = self._probe([_QUESTION, _REPLY, _SYSTEM, _QUESTION])
        self._has_late_system = 0 <= late.find(_REPLY["content"]) < late.find(_PROBE)
        self._try_tools(known is not None)
        self._markers: InputMarkers | None = None
        if not parse_control_tokens:
            added = pretrained.backend_tokenizer.get_added_tokens_decoder()
            sample = late + self._probe([_QUESTION, _CALLS, _RESULT], add_generation_prompt=True)
            self._markers = InputMarkers(added, self.source, sample, self.tool_format)

    def _try_tools(self, known: bool) -> None:
        tools = [{"type": "function", "function": _FUNCTION}]
        lists_tools = _PROBE in self._probe([_QUESTION], tools=tools)
        offered = [{"type": "function", "function": _FUNCTION | {"name": "f"}}]
        loop = self._probe([_QUESTION, _CALLS, _RESULT], tools=offered)
        self._lists_tools = known and lists_tools
        self._has_calls, self._shows_ids = known and _PROBE in loop, _ID in loop
        # A template that prints any role would print "tool" too, to a model that never saw it.
        self._has_results = known and (lists_tools or format_of(self.source) is not None)
        later = self._probe([_SYSTEM, _QUESTION, _REPLY])
        self._loses_system = self._has_system and bool(later) and _PROBE not in later
        thought = [_QUESTION, _CALLS | {"reasoning_content": "thought_4f1c"}, _RESULT]
        self._thinks_in_parts = "[THINK]" in self.source and "thought_4f1c" not in self._probe(
            thought
        )
        self.fallback = None
        if self.source and not known:
            cause = "lists tools in an unknown format" if lists_tools else "has no tools"
            self.fallback = (
                f"its chat template {cause}, so requests with tools will teach it the Hermes "
                "format. requests.tool_format can name another."
            )

    def render(
        self,
        conversation: Conversation,
        variables: dict[str, Any],
        with_tools: bool = True,
        cpu_s: float = math.inf,
    ) -> str:
        """Where a client's text spells a control token, the result has a mark for `Tokenizer`."""
        if not self.source:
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
        marker = RequestMarker(self._markers)
        described = marker.value(described)
        variables = {
            name: value if value == self._own_variables.get(name) else marker.value(value)
            for name, value in variables.items()
        }
        continues = conversation.open_text() is not None
        options = variables | {
            "add_generation_prompt": not continues
            and conversation.add_generation_prompt is not False,
            "continue_final_message": continues,
        }
        tools = described if self._lists_tools else []
        try:
            turns = self._adapted(list(map(_turn, conversation.messages)), described, marker)
            with cpu_limit(cpu_s):
                try:
                    return self._render(turns, tools, **options)
                except Exception:
                    completed = [_completed(tool) for tool in tools]
                    return self._render(self._mended(turns), completed, **options)
        except InvalidRequest:
            raise
        except TooSlow:
            raise InvalidRequest(
                f"The model's chat template takes over this server's {cpu_s:g} seconds for these "
                "messages. Send fewer.",
                "messages",
            ) from None
        except Exception as error:  # a template is a program, and may fail in any way
            cause = unmarked(str(error))[:500]
            raise InvalidRequest(
                f"The model's chat template refused the messages: {cause}", "messages"
            ) from None

    def open_text(self, conversation: Conversation) -> str | None:
        """The text that the answer continues, marked as it is in the prompt."""
        if (text := conversation.open_text()) is None:
            return None
        turn = {"role": conversation.messages[-1].role, "content": text}
        return RequestMarker(self._markers).turn(turn)["content"]

    def _adapted(
        self, turns: list[Turn], tools: list[dict[str, Any]], marker: RequestMarker
    ) -> list[Turn]:
        """For what the template would get wrong without a word."""
        form = self.tool_format
        if not self._has_late_system:
            turns = history.with_one_system_turn(turns)
        turns = self._with_own_ids(history.with_results_in_order(turns))
        # The steps below write the format's own tokens into the turns, so the marking comes first.
        turns = self._with_own_calls(list(map(marker.turn, turns)))
        if not self._has_results:
            turns = results_as_user_turns(turns)
        elif form.result_role != "tool":
            turns = [t | {"role": form.result_role} if t["role"] == "tool" else t for t in turns]
        if tools and form.tools_in_system_turn:
            first, *rest = (
                turns if turns[0]["role"] == "system" else [_SYSTEM | {"content": ""}, *turns]
            )
            turns = [first | {"tools": dumped([tool["function"] for tool in tools])}, *rest]
        elif tools and not self._lists_tools:
            turns = self._instructed(turns, instructions(tools, form.syntax))
        return history.without_system_turn(turns, last=True) if self._loses_system else turns

    def _with_own_ids(self, turns: list[Turn]) -> list[Turn]:
        if self.tool_format.ids == "nine characters":
            return history.with_ids(turns, history.nine_characters)
        if self.tool_format.ids == "numbered":
            return history.with_ids(turns, self._numbered)
        return turns

    def _with_own_calls(self, turns: list[Turn]) -> list[Turn]:
        form = self.tool_format
        if not form.syntax.takes_any_arguments:
            turns = list(map(history.with_objects_for_arguments, turns))
        if not self._has_calls:
            gap = "\n" if form is FORMATS[FALLBACK] else ""
            return [with_calls_as_text(turn, form.syntax, gap) for turn in turns]
        if form.text_as_reasoning:
            turns = list(map(history.with_text_as_reasoning, turns))
        if form.calls_a_turn != "any":
            turns = history.one_call_a_turn(turns, paired=form.calls_a_turn != "one")
        return turns

    def _numbered(self, call: Turn, place: int, number: int) -> str:
        """A template that makes the calls' ids itself counts within each turn."""
        return f"functions.{call['function']['name']}:{number if self._shows_ids else place}"

    def _mended(self, turns: list[Turn]) -> list[Turn]:
        """For a history that the template has refused."""
        turns = history.with_one_system_turn(turns)
        if not self._has_system:
            turns = history.without_system_turn(turns, last=False)
        return history.alternating(turns)

    def _instructed(self, turns: list[Turn], text: str) -> list[Turn]:
        first, *rest = turns
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if self._has_system:
            return [{"role": "system", "content": text}, *turns]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]

    def _render(self, turns: list[Turn], tools: list[Any] | None = None, **options: Any) -> str:
        shaped, tools = list(map(self._shaped, turns)), tools or self._no_tools
        source = watched(self._choose(tools=tools))
        return self._apply(shaped, tools=tools, chat_template=source, tokenize=False, **options)

    def _shaped(self, turn: Turn) -> Turn:
        content, reasoning = turn["content"], turn.get("reasoning_content")
        if reasoning and self._thinks_in_parts:
            return turn | {
                "content": [{"type": "thinking", "thinking": reasoning}, *_parts(content)]
            }
        if reasoning:
            turn = turn | {"thinking": reasoning, "reasoning": reasoning}
        return (
            turn | {"content": _parts(content)}
            if self._needs_parts or IMAGE_MARK in content
            else turn
        )

    def _probe(self, turns: list[Turn], **options: Any) -> str:
        try:
            return self._render(turns, **options)
        except TemplateSyntaxError as error:
            raise ValueError(f"The chat_template is not valid Jinja: {error}") from None
        except Exception:
            return ""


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
            arguments = read_json(arguments.encode(errors="replace"))
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}


def _described(tool: Tool) -> dict[str, Any]:
    return tool.model_dump(exclude_none=True, exclude={"function": {"strict"}})


def _completed(tool: dict[str, Any]) -> dict[str, Any]:
    """With the fields that are optional to clients, and not to some templates."""
    function = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": function | tool["function"]}
