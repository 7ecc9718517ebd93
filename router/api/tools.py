"""How models write tool calls, and how to tell one whose template knows none."""

import json
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ...workers.protocol.errors import InvalidRequest
from .checks import shown
from .schemas import ChatBody, Function, NamedTool

Turn = dict[str, Any]

RESULT_OPENER, RESULT_CLOSER = "<tool_response>\n", "</tool_response>"


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """A call is a JSON object with a name and arguments: between tags, or the whole answer."""

    arguments_key: str
    separator: str
    opener: str = ""
    closer: str = ""

    def head(self, name: str) -> str:
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    def write(self, name: str, arguments: str) -> str:
        call = self.head(name) + arguments + "}"
        return f"{self.opener}\n{call}\n{self.closer}" if self.opener else call


FORMATS = {
    "hermes": ToolFormat("arguments", "\n", "<tool_call>", "</tool_call>"),
    "llama3": ToolFormat("parameters", "; "),
}


@dataclass(frozen=True, slots=True)
class ToolUse:
    """What one request lets its answers call."""

    functions: list[Function]
    required: bool
    parallel: bool


def tool_use(body: ChatBody) -> ToolUse | None:
    choice = body.tool_choice or "auto"
    functions = {tool.function.name: tool.function for tool in body.tools or ()}
    if len(functions) < len(body.tools or ()):
        raise InvalidRequest("Two tools have the same name; each needs its own.", "tools")
    if isinstance(choice, NamedTool):
        name = choice.function.name
        if name not in functions:
            raise InvalidRequest(
                f"tool_choice names {shown(name)}, but tools has only {shown(list(functions))}.",
                "tool_choice",
            )
        return ToolUse([functions[name]], required=True, parallel=False)
    if choice == "required" and not functions:
        raise InvalidRequest("tool_choice is 'required', but there are no tools.", "tool_choice")
    if choice == "none" or not functions:
        return None
    parallel = body.parallel_tool_calls is not False
    return ToolUse(list(functions.values()), choice == "required", parallel)


def instructions(tools: list[dict[str, Any]], form: ToolFormat) -> str:
    described = "\n".join(_json(tool["function"]) for tool in tools)
    return (
        f"You can call these functions, whose arguments are given as JSON Schema:\n{described}\n\n"
        f"To call one, answer in this form:\n{form.write('FUNCTION', '{ARGUMENTS}')}"
    )


def as_plain_turns(turns: list[Turn], form: ToolFormat) -> list[Turn]:
    """Write calls into the assistant's text, and each run of results as one user turn."""
    plain: list[Turn] = []
    for is_result, run in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        if is_result:
            results = (f"{RESULT_OPENER}{turn['content']}\n{RESULT_CLOSER}" for turn in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += (_with_calls_as_text(turn, form) for turn in run)
    return plain


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Llama 3's template refuses a turn with several."""
    split: list[Turn] = []
    for turn in turns:
        split += [turn | {"tool_calls": [call]} for call in turn.get("tool_calls", ())] or [turn]
    return split


def _with_calls_as_text(turn: Turn, form: ToolFormat) -> Turn:
    if "tool_calls" not in turn:
        return turn
    functions = (call["function"] for call in turn["tool_calls"])
    calls = form.separator.join(form.write(f["name"], _json(f["arguments"])) for f in functions)
    return {"role": turn["role"], "content": "\n".join(filter(None, (turn["content"], calls)))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
