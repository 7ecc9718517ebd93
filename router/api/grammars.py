"""The llguidance grammar that enforces a request's `response_format` and tool calls."""

import json
from typing import Any

from llguidance import LLMatcher

from ...workers.protocol.errors import InvalidRequest
from .checks import check_count
from .reasoning import CLOSER, OPENER, Thinking
from .schemas import Function, Generation, SchemaFormat
from .tokenizer import Tokenizer
from .tools import ToolFormat, ToolUse

_SPACE = r"[\x20\x0A\x0D\x09]{1,16}"
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Grammar:
    """Lark rules, collected as each part of an answer is described."""

    def __init__(self, tokenizer: Tokenizer, most_bytes: int) -> None:
        self._tokenizer = tokenizer
        self._most_bytes = most_bytes
        self._bytes = 0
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
        check_count(field, self._bytes, self._most_bytes, "bytes of schema")
        text = json.dumps(schema | {"x-guidance": {"whitespace_pattern": _SPACE}})
        _validate(LLMatcher.grammar_from_json_schema(text), field, whose)
        return self._rule(f"%json {text}")

    def _rule(self, definition: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {definition}")
        return name

    def _start(self, definition: str, field: str) -> str:
        grammar = "\n".join([f"start: {definition}", *self._rules])
        _validate(grammar, field)
        return grammar


def _lists_all_its_arguments(schema: dict[str, Any]) -> bool:
    """Then no others are allowed: JSON Schema would let a model invent some."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _PLAIN_OBJECT
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def _validate(grammar: str, field: str, whose: str = "") -> None:
    """A warning means that something would be dropped, so it counts as an error."""
    _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    if problems:
        raise _unenforceable(field, whose, problems[0][:500])


def _unenforceable(field: str, whose: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"The schema{whose} in {field} cannot be enforced: {reason}", field)
