"""Writes tools, calls and results into turns as text, where a chat template cannot."""

from itertools import groupby
from typing import Any

from ..tools.formats import RESULT_CLOSER, RESULT_OPENER
from ..tools.syntaxes.base import Syntax
from ..tools.values import dumped

Turn = dict[str, Any]  # a message as chat templates take it


def instructions(tools: list[dict[str, Any]], syntax: Syntax) -> str:
    """Returns the text that tells a model its tools, and how to call one."""
    described = "\n".join(dumped(tool["function"]) for tool in tools)
    arguments = {"ARGUMENT": "VALUE"}
    call = {"id": "a1B2c3D4e", "function": {"name": "FUNCTION", "arguments": arguments}}
    example = syntax.write([call]).replace(dumped(arguments), "{ARGUMENTS}").strip()
    return (
        f"You can call these functions, whose arguments are given as JSON Schema:\n{described}\n\n"
        f"To call one, answer in this form:\n{example}"
    )


def results_as_user_turns(turns: list[Turn]) -> list[Turn]:
    """Replaces each run of tool results with one user turn."""
    plain: list[Turn] = []
    for is_result, run in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        if is_result:
            results = (f"{RESULT_OPENER}{turn['content']}\n{RESULT_CLOSER}" for turn in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += run
    return plain


def with_calls_as_text(turn: Turn, syntax: Syntax, gap: str) -> Turn:
    """Writes a turn's calls at the end of its content, after `gap`."""
    if "tool_calls" not in turn:
        return turn
    content = gap.join(filter(None, (turn["content"], syntax.write(turn["tool_calls"]))))
    kept = {key: turn[key] for key in ("role", "reasoning_content") if key in turn}
    return kept | {"content": content}
