"""Writing tools, calls and results into turns, where a chat template cannot."""

import json
from itertools import groupby
from typing import Any

from .tools import RESULT_CLOSER, RESULT_OPENER, ToolFormat

Turn = dict[str, Any]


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
