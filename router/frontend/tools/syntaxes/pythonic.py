"""Calls written as a Python list. Their values are literals, and are never evaluated."""

import re
import string
from dataclasses import dataclass
from typing import Any

from ..answer import Answer
from ..reader import Reader, Step
from ..rules import ArgumentRules, restricts_text
from ..values import Schema, as_json, dumped, json_object
from .base import KEY, Listed

_NAME = string.ascii_letters + string.digits + "_.:/-"
_SINGLY_QUOTED = r"/'([^'\\\x00-\x1F]|\\[\\'nrt])*'/"
_QUOTE, _UNESCAPED = "'", r"/[^\\\x00-\x1F]*/"
_ARGUMENT = re.compile(r"\s*([^=\s][^=]*)=(.*)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Pythonic(Listed):
    """Calls such as `[weather(city='Oslo', days=2), time()]`."""

    head: str = "{name}("
    tail: str = ")"
    between: str = ", "

    def write_arguments(self, arguments: Any) -> str:
        return ", ".join(
            f"{key}={dumped(value) if isinstance(value, (dict, list)) else repr(value)}"
            for key, value in arguments.items()
        )

    def read_calls(self, reader: Reader, answer: Answer, opener: str | None) -> Step[None]:
        """Parses a list of calls, which count only once the list has closed.

        Without an `opener`, each call has to name one of the request's tools.
        """
        written = [(yield from reader.skip(string.whitespace + "["))]
        calls: list[tuple[str, str]] = []
        while not (closed := (yield from reader.take("]"))):
            name = yield from reader.skip(_NAME)
            written.append(name)
            if not (opener or answer.has_function(name)) or not (yield from reader.take("(")):
                break
            arguments = yield from _read_arguments(reader, written)
            if arguments is None:
                break
            calls.append((name, arguments))
            written.append((yield from reader.skip(string.whitespace + ",")))
        text = "".join(written) + (closed or "")
        if closed and calls and all(answer.add_call(*call) for call in calls):
            return
        looks_like_call = bool(opener) or "(" in text
        answer.add_malformed_call(text, not closed and reader.truncated and looks_like_call)

    def arguments_rule(self, arguments: ArgumentRules) -> str:
        rules = arguments.rules

        def member(key: str | None, schema: object) -> str:
            values = [
                choice for each in arguments.branches(schema) for choice in _values(arguments, each)
            ]
            opening = f'{KEY} "="' if key is None else dumped(f"{key}=")
            return f"{opening} ({' | '.join(values)})"

        objects = arguments.branches(arguments.root)
        return rules.either([arguments.members(each, member, ", ") or '""' for each in objects])


def _values(arguments: ArgumentRules, schema: Schema) -> list[str]:
    """Returns the rules for a value: its JSON, and Python's spelling where that is simple."""
    kind = schema["type"]
    choices = [
        arguments.json({key: value for key, value in schema.items() if key != "type" or kind})
    ]
    if "enum" in schema and not restricts_text(schema):
        choices += [
            dumped(repr(each)) for each in schema["enum"] if kind not in ("integer", "number")
        ]
    elif kind in ("boolean", "null") and "enum" not in schema:
        choices += ['"True"', '"False"'] if kind == "boolean" else ['"None"']
    elif kind == "string" and not restricts_text(schema):
        choices.append(_SINGLY_QUOTED)
    elif kind == "string" and not schema.keys() & {"format", "not"}:
        choices.append(f"{dumped(_QUOTE)} {arguments.string(schema, _QUOTE, _UNESCAPED)}")
    return choices


def _read_arguments(reader: Reader, written: list[str]) -> Step[str | None]:
    """Parses through the closing parenthesis, and returns the arguments' JSON or None.

    All the text that is read is appended to `written`.
    """
    written.append("(")
    members: dict[str, str] = {}
    start, depth = len(written), 0
    while delimiter := (
        yield from reader.outside_quotes((*"()[]{},",), written.append, ("'", '"'))
    ):
        if delimiter in "([{":
            depth += 1
        elif delimiter in ")]}":
            depth -= 1
        written.append(delimiter)
        if depth < 0 or (depth == 0 and delimiter == ","):
            text = "".join(written[start:-1])
            start = len(written)
            argument = _ARGUMENT.fullmatch(text)
            value = as_json(argument[2]) if argument else None
            if argument and value:
                members[argument[1].rstrip()] = value
            elif text.strip():
                return None
            if depth < 0:
                return json_object(members)
    return None
