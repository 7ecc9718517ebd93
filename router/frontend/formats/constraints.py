"""The grammar of a whole answer: its reasoning, then text of some format or tool calls."""

import json
from typing import Any

from ..conversation import Function, ToolUse
from ..grammar import Grammar
from ..options import AnswerFormat, Language
from .reasoning import CLOSER, OPENER, Thinking
from .tools import ToolFormat

_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def completion_grammar(grammar: Grammar, wanted: AnswerFormat) -> str:
    return grammar.start(_formatted(grammar, wanted), _field(wanted))


def chat_grammar(
    grammar: Grammar,
    wanted: AnswerFormat | None,
    thinking: Thinking,
    use: ToolUse | None,
    form: ToolFormat,
) -> str | None:
    answer = None
    if wanted is not None and not (use and use.required):
        answer = _formatted(grammar, wanted)
    if use and (use.required or use.narrowed or answer or any(f.strict for f in use.functions)):
        answer = _with_calls(grammar, answer, use, form)
    if answer is None:
        return None
    field = "tools" if use else _field(wanted)
    return grammar.start(f"{_reasoning(grammar, thinking)} ({answer})", field)


def _formatted(grammar: Grammar, wanted: AnswerFormat) -> str:
    if isinstance(wanted, Language):
        return grammar.language(wanted, _field(wanted))
    return grammar.json(wanted, _field(wanted))


def _field(wanted: AnswerFormat | None) -> str:
    return "structured_outputs" if isinstance(wanted, Language) else "response_format"


def _with_calls(grammar: Grammar, formatted: str | None, use: ToolUse, form: ToolFormat) -> str:
    call = grammar.rule(" | ".join(_call(grammar, function, form) for function in use.functions))
    opener = ""
    if form.opener:
        opener = grammar.tag(form.opener)
        call = grammar.rule(f'"\\n" {call} "\\n" {grammar.tag(form.closer)}')
    calls = f"{call} ({json.dumps(form.separator)} {opener} {call})*" if use.parallel else call
    if use.required:
        return f"{opener} {calls}"
    if formatted:
        return f"{formatted} | {opener} {calls}"
    if form.opener:
        return f"TEXT | {grammar.text_until(form.opener)} {calls}"
    return rf"/\s*[^{{\s](?s:.*)/ | {calls}"


def _call(grammar: Grammar, function: Function, form: ToolFormat) -> str:
    schema = {"type": "object"} | (function.parameters or {"properties": {}})
    if _lists_all_its_arguments(schema):
        schema["additionalProperties"] = False
    arguments = grammar.json(schema, "tools", f" of {function.name}")
    return f'{json.dumps(form.head(function.name))} {arguments} "}}"'


def _reasoning(grammar: Grammar, thinking: Thinking) -> str:
    if thinking is Thinking.OVER:
        return ""
    rest = f"{grammar.text_until(CLOSER)} SPACE?"
    return rest if thinking is Thinking.OPEN else f"({grammar.tag(OPENER)} {rest})?"


def _lists_all_its_arguments(schema: dict[str, Any]) -> bool:
    """Then no others are allowed: JSON Schema would let a model invent some."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _PLAIN_OBJECT
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )
