"""Renders messages into a prompt's text, with the model's chat template."""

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
from .efforts import effort_map
from .inputs import InputMarkers, RequestMarker
from .source_edits import edit_source
from .time_limit import TooSlow, cpu_limit, with_time_checks
from .tool_prompts import Turn, instructions, results_as_user_turns, with_calls_as_text
from .tool_schemas import loses_parameters, with_every_parameter

# The parts of the probes. A template supports a part if the part's text appears in the prompt.
_PROBE_TEXT = "probe_4f1c"
_PROBE_ID = "probe4f1c"
_QUESTION = {"role": "user", "content": "?"}
_REPLY = {"role": "assistant", "content": "probe_0"}
_SYSTEM = {"role": "system", "content": _PROBE_TEXT}
_DOCUMENT = {"doc_id": "1", "title": "Title", "text": _PROBE_TEXT}
_FUNCTION = {"name": _PROBE_TEXT, "description": "", "parameters": {"properties": {}}}
_CALL = {
    "id": _PROBE_ID,
    "type": "function",
    "function": {"name": _PROBE_TEXT, "arguments": {"a": _PROBE_TEXT}},
}
_CALLS: Turn = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Turn = {"role": "tool", "name": "f", "content": "3", "tool_call_id": "123456789"}


class ChatTemplate:
    """A model's chat template, and what is known of the histories that it accepts.

    Templates differ in their support for system messages, tools and content parts. The constructor
    finds out by rendering small probes, and `render` reshapes each history to suit.
    """

    def __init__(
        self,
        pretrained: Any,
        tool_format: str,
        today: date | None = None,
        parse_control_tokens: bool = False,
        operator_variables: dict[str, Any] | None = None,
    ) -> None:
        """`operator_variables` are the operator's, so they may spell control tokens."""
        self._operator_variables = operator_variables or {}
        self._apply_template = pretrained.apply_chat_template
        self._choose_template = pretrained.get_chat_template
        self._reserved = {"messages", *inspect.signature(self._apply_template).parameters}
        self._reserved.remove("documents")
        given = pretrained.chat_template
        if isinstance(given, dict):
            pretrained.chat_template = {
                name: edit_source(each, today) for name, each in given.items()
            }
        elif given:
            pretrained.chat_template = edit_source(given, today)
        self.source = "".join(given.values()) if isinstance(given, dict) else given or ""
        known = format_of(self.source) if tool_format == "auto" else tool_format
        self.tool_format = FORMATS[known or FALLBACK]
        # The probes render with these three, and then set them.
        self._needs_parts = False  # content must be a list of parts
        self._thinks_in_parts = False  # reasoning must be a content part
        self._no_tools: list[Any] | None = None  # the value of `tools` when there are none
        asked = [{"role": "user", "content": _PROBE_TEXT}]
        if not self._probe(asked):  # the template may loop over `tools` even if it is None
            self._no_tools = []
            if not self._probe(asked):
                self._no_tools = None
        self._needs_parts = _PROBE_TEXT not in self._probe(asked)
        self._accepts_system = _PROBE_TEXT in self._probe([_SYSTEM, _QUESTION])
        late = self._probe([_QUESTION, _REPLY, _SYSTEM, _QUESTION])
        self._accepts_late_system = 0 <= late.find(_REPLY["content"]) < late.find(_PROBE_TEXT)
        self._probe_tools(known is not None)
        self._shows_documents = _PROBE_TEXT in self._probe([_QUESTION], documents=[_DOCUMENT])
        self._loses_parameters = self._lists_tools and loses_parameters(self._with_only_tools)
        self._efforts = effort_map(self.source, self._with_only_effort)
        self._markers: InputMarkers | None = None
        if not parse_control_tokens:
            added = pretrained.backend_tokenizer.get_added_tokens_decoder()
            sample = late + self._probe([_QUESTION, _CALLS, _RESULT], add_generation_prompt=True)
            self._markers = InputMarkers(added, self.source, sample, self.tool_format)

    def _probe_tools(self, known_format: bool) -> None:
        """Finds out whether the template renders tools, calls, their ids and their results."""
        tools = [{"type": "function", "function": _FUNCTION}]
        lists_tools = _PROBE_TEXT in self._probe([_QUESTION], tools=tools)
        offered = [{"type": "function", "function": _FUNCTION | {"name": "f"}}]
        with_call = self._probe([_QUESTION, _CALLS, _RESULT], tools=offered)
        self._lists_tools = known_format and lists_tools
        self._renders_calls = known_format and _PROBE_TEXT in with_call
        self._shows_ids = _PROBE_ID in with_call
        # A template that prints any role would print "tool" too, to a model that never saw it.
        self._renders_results = known_format and (lists_tools or format_of(self.source) is not None)
        stray = self._probe([_QUESTION, _REPLY, _RESULT | {"content": _PROBE_TEXT}])
        self._shows_stray_results = _PROBE_TEXT in stray
        later = self._probe([_SYSTEM, _QUESTION, _REPLY])
        self._loses_system = self._accepts_system and bool(later) and _PROBE_TEXT not in later
        thought = [_QUESTION, _CALLS | {"reasoning_content": "thought_4f1c"}, _RESULT]
        if "[THINK]" in self.source:
            self._thinks_in_parts = "thought_4f1c" not in self._probe(thought)
        self.fallback = None  # a warning for the operator, if the Hermes format stands in
        if self.source and not known_format:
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
        """Returns the prompt's text, within `cpu_s` seconds of CPU time.

        Where a client's text spells a control token, the result has a mark for `Tokenizer`. If the
        template refuses the history, it is tried once more in a plainer form.
        """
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
        if variables.get("documents") and not self._shows_documents:
            raise InvalidRequest(
                "This model's chat template does not show documents; put their text in a message.",
                "documents",
            )
        described = (
            [_tool_description(tool) for tool in conversation.tools or ()] if with_tools else []
        )
        marker = RequestMarker(self._markers)
        effort = variables.get("reasoning_effort")
        if isinstance(effort, str) and effort in self._efforts:
            variables = variables | {"reasoning_effort": self._efforts[effort]}
        variables = {
            name: value if value == self._operator_variables.get(name) else marker.value(value)
            for name, value in variables.items()
        }
        continues = conversation.open_text() is not None
        opens_answer = not continues and conversation.add_generation_prompt is not False
        options = variables | {
            "add_generation_prompt": opens_answer,
            "continue_final_message": continues,
        }
        try:
            with cpu_limit(cpu_s):
                if described and self._loses_parameters:
                    described = with_every_parameter(described, self._with_only_tools)
                described = marker.value(described)
                tools = described if self._lists_tools else []
                turns = self._adapted(list(map(_turn, conversation.messages)), described, marker)
                try:
                    return self._render(turns, tools, **options)
                except Exception:
                    completed = [_with_optional_fields(tool) for tool in tools]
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
        """Returns the text that the answer continues, marked as it is in the prompt, or None."""
        if (text := conversation.open_text()) is None:
            return None
        turn = {"role": conversation.messages[-1].role, "content": text}
        return RequestMarker(self._markers).turn(turn)["content"]

    def _adapted(
        self, turns: list[Turn], tools: list[dict[str, Any]], marker: RequestMarker
    ) -> list[Turn]:
        """Reshapes the parts of a history that the template would silently render wrong."""
        tool_format = self.tool_format
        if not self._accepts_late_system:
            turns = history.with_one_system_turn(turns)
        turns = self._with_format_ids(history.with_results_in_order(turns))
        # The steps below write the format's own tokens into the turns, so the marking comes first.
        turns = self._with_format_calls(list(map(marker.turn, turns)))
        if not self._renders_results:
            turns = results_as_user_turns(turns)
        elif self._renders_calls and not self._shows_stray_results:
            turns = history.with_stray_results_as_user(turns)
        if tool_format.result_role != "tool":
            role = {"role": tool_format.result_role}
            turns = [turn | role if turn["role"] == "tool" else turn for turn in turns]
        if tools and tool_format.tools_in_system_turn:
            if turns[0]["role"] != "system":
                turns = [{"role": "system", "content": ""}, *turns]
            first, *rest = turns
            turns = [first | {"tools": dumped([tool["function"] for tool in tools])}, *rest]
        elif tools and not self._lists_tools:
            turns = self._with_instructions(turns, instructions(tools, tool_format.syntax))
        return history.without_system_turn(turns, last=True) if self._loses_system else turns

    def _with_format_ids(self, turns: list[Turn]) -> list[Turn]:
        """Gives calls and results ids of the form that the model was trained on."""
        if self.tool_format.ids == "nine characters":
            return history.with_ids(turns, history.nine_characters)
        if self.tool_format.ids == "numbered":
            return history.with_ids(turns, self._numbered_id)
        return turns

    def _with_format_calls(self, turns: list[Turn]) -> list[Turn]:
        """Reshapes past calls for the template, or writes them as text if it renders none."""
        tool_format = self.tool_format
        if not tool_format.syntax.takes_any_arguments:
            turns = list(map(history.with_objects_for_arguments, turns))
        if not self._renders_calls:
            gap = "\n" if tool_format is FORMATS[FALLBACK] else ""
            return [with_calls_as_text(turn, tool_format.syntax, gap) for turn in turns]
        if tool_format.text_as_reasoning:
            turns = list(map(history.with_text_as_reasoning, turns))
        if tool_format.calls_per_turn != "any":
            turns = history.one_call_per_turn(turns, paired=tool_format.calls_per_turn != "one")
        return turns

    def _numbered_id(self, call: Turn, index_in_turn: int, index_in_chat: int) -> str:
        """Returns an id in Kimi's form.

        A template that makes ids itself counts within each turn.
        """
        number = index_in_chat if self._shows_ids else index_in_turn
        return f"functions.{call['function']['name']}:{number}"

    def _mended(self, turns: list[Turn]) -> list[Turn]:
        """Reshapes a history that the template has refused, so that its roles alternate."""
        turns = history.with_one_system_turn(turns)
        if not self._accepts_system:
            turns = history.without_system_turn(turns, last=False)
        return history.alternating(turns)

    def _with_instructions(self, turns: list[Turn], text: str) -> list[Turn]:
        """Adds `text` to the system message, or to the first message if there can be none."""
        first, *rest = turns
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if self._accepts_system:
            return [{"role": "system", "content": text}, *turns]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]

    def _render(self, turns: list[Turn], tools: list[Any] | None = None, **options: Any) -> str:
        shaped = list(map(self._shaped, turns))
        tools = tools or self._no_tools
        source = with_time_checks(self._choose_template(tools=tools))
        return self._apply_template(
            shaped, tools=tools, chat_template=source, tokenize=False, **options
        )

    def _shaped(self, turn: Turn) -> Turn:
        """Puts a turn's content and reasoning in the fields where templates look for them."""
        content = turn["content"]
        reasoning = turn.get("reasoning_content")
        if reasoning and self._thinks_in_parts:
            return turn | {
                "content": [{"type": "thinking", "thinking": reasoning}, *_parts(content)]
            }
        if reasoning:
            turn = turn | {"thinking": reasoning, "reasoning": reasoning}
        if self._needs_parts or IMAGE_MARK in content:
            return turn | {"content": _parts(content)}
        return turn

    def _with_only_tools(self, tools: list[dict[str, Any]]) -> str:
        return self._probe([_QUESTION], tools=tools)

    def _with_only_effort(self, effort: str) -> str:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return self._probe([_QUESTION], add_generation_prompt=True, **variables)

    def _probe(self, turns: list[Turn], **options: Any) -> str:
        """Renders a probe, and returns an empty string if the template refuses it."""
        try:
            return self._render(turns, **options)
        except TemplateSyntaxError as error:
            raise ValueError(f"The chat_template is not valid Jinja: {error}") from None
        except TooSlow:
            raise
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
    """Splits content into text and image parts.

    The line breaks that `text_of` put around each image are removed.
    """
    first, *rest = re.split(f"\n?{IMAGE_MARK}\n?", content)
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for text in rest:
        parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts


def _call(call: PastCall) -> dict[str, Any]:
    """Returns a past call as templates expect it, with its arguments as an object.

    Arguments that are not valid JSON, as when a call was cut short, stay a string.
    """
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(orjson.JSONDecodeError):
            arguments = read_json(arguments.encode(errors="replace"))
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}


def _tool_description(tool: Tool) -> dict[str, Any]:
    return tool.model_dump(exclude_none=True, exclude={"function": {"strict"}})


def _with_optional_fields(tool: dict[str, Any]) -> dict[str, Any]:
    """Fills in the fields that clients may omit but some templates require."""
    function = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": function | tool["function"]}
