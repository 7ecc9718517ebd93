"""The llguidance grammar that enforces a request's `response_format` and tool calls."""

import json
from typing import Any

from llguidance import LLMatcher

from ...configs.api import Limits
from ...workers.protocol.errors import InvalidRequest
from ...workers.readers.grammars import on_deep_stack
from .checks import check_count
from .reasoning import CLOSER, OPENER, Thinking
from .schemas import Function, Generation, SchemaFormat
from .tokenizer import Tokenizer
from .tools import ToolFormat, ToolUse

_SPACE = r"[\x20\x0A\x0D\x09]{1,16}"
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Grammar:
    """Lark rules, collected as each part of an answer is described."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self._tokenizer, self._limits = tokenizer, limits
        self._schemas: list[tuple[str, str, str]] = []  # field, owner and text
        self._bytes = self._properties = 0
        self._rules = [r"TEXT: /(?s:.*)/", f"SPACE: /{_SPACE}/"]

    def of_completion(self, body: Generation) -> str | None:
        formatted = self._formatted(body)
        return formatted and self._start(formatted, "response_format")

    def of_chat(
        self, body: Generation, thinking: Thinking, use: ToolUse | None, form: ToolFormat
    ) -> str | None:
        answer = None if use and use.required else self._formatted(body)
        if use and (use.required or answer or any(f.strict for f in use.functions)):
            answer = self._with_calls(answer, use, form)
        if answer is None:
            return None
        field = "tools" if use else "response_format"
        return self._start(f"{self._reasoning(thinking)} ({answer})", field)

    def _formatted(self, body: Generation) -> str | None:
        form = body.response_format
        if form is None or form.type == "text":
            return None
        schema = form.json_schema.definition if isinstance(form, SchemaFormat) else None
        return self._json({"type": "object"} if schema is None else schema, "response_format")

    def _with_calls(self, formatted: str | None, use: ToolUse, form: ToolFormat) -> str:
        call = self._rule(" | ".join(self._call(function, form) for function in use.functions))
        opener = ""
        if form.opener:
            opener = self._tag(form.opener)
            call = self._rule(f'"\\n" {call} "\\n" {self._tag(form.closer)}')
        calls = f"{call} ({json.dumps(form.separator)} {opener} {call})*" if use.parallel else call
        if use.required:
            return f"{opener} {calls}"
        if formatted:
            return f"{formatted} | {opener} {calls}"
        if form.opener:
            return f"TEXT | {self._text_until(form.opener)} {calls}"
        return rf"/\s*[^{{\s](?s:.*)/ | {calls}"

    def _call(self, function: Function, form: ToolFormat) -> str:
        schema = {"type": "object"} | (function.parameters or {"properties": {}})
        if _lists_all_its_arguments(schema):
            schema["additionalProperties"] = False
        arguments = self._json(schema, "tools", f" of {function.name}")
        return f'{json.dumps(form.head(function.name))} {arguments} "}}"'

    def _reasoning(self, thinking: Thinking) -> str:
        if thinking is Thinking.OVER:
            return ""
        rest = f"{self._text_until(CLOSER)} SPACE?"
        return rest if thinking is Thinking.OPEN else f"({self._tag(OPENER)} {rest})?"

    def _tag(self, tag: str) -> str:
        """llguidance matches an added token only by its id, never by its text."""
        token = self._tokenizer.tag_id(tag)
        return json.dumps(tag) if token is None else f"<[{token}]>"

    def _text_until(self, tag: str) -> str:
        text = f"TEXT {self._tag(tag)}"
        return self._rule(text, "[lazy]") if self._tokenizer.tag_id(tag) is None else text

    def _json(self, schema: dict[str, Any], field: str, whose: str = "") -> str:
        if "x-guidance" in schema:
            raise _unenforceable(field, whose, "the keyword x-guidance is not supported")
        self._bytes += len(json.dumps(schema))
        check_count(field, self._bytes, self._limits.schema_bytes, "bytes of schema")
        self._properties += _count_properties(schema)
        check_count(field, self._properties, self._limits.schema_properties, "schema properties")
        text = json.dumps(schema | {"x-guidance": {"whitespace_pattern": _SPACE}})
        self._schemas.append((field, whose, text))
        return self._rule(f"%json {text}")

    def _rule(self, definition: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {definition}")
        return name

    def _start(self, definition: str, field: str) -> str:
        grammar = "\n".join([f"start: {definition}", *self._rules])
        if (problem := _problem(grammar)) is None:
            return grammar
        for own_field, whose, text in self._schemas:
            if own_problem := _problem(f'{{"grammars": [{{"json_schema": {text}}}]}}'):
                raise _unenforceable(own_field, whose, own_problem)
        raise _unenforceable(field, "", problem)


def _lists_all_its_arguments(schema: dict[str, Any]) -> bool:
    """Then no others are allowed: JSON Schema would let a model invent some."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _PLAIN_OBJECT
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def _count_properties(value: Any) -> int:
    """The time to compile an object grows faster than the number of names in it."""
    if isinstance(value, list):
        return sum(map(_count_properties, value))
    if not isinstance(value, dict):
        return 0
    names = (value.get("properties"), value.get("required"))
    own = max(len(each) if isinstance(each, (dict, list)) else 0 for each in names)
    return own + sum(map(_count_properties, value.values()))


def _problem(grammar: str) -> str | None:
    failed, problems = on_deep_stack(lambda: LLMatcher.validate_grammar_with_warnings(grammar))
    return problems[0][:500] if failed else None


def _unenforceable(field: str, whose: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"The schema{whose} in {field} cannot be enforced: {reason}", field)
