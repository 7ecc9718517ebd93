"""Gemma's call syntax, which is like JSON with unquoted, sorted keys and a token for quotes."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .....workers.common.protocol.errors import InvalidRequest
from ..answer import Answer
from ..reader import Reader, Step
from ..rules import ArgumentRules, repeats
from ..values import Schema, as_json, dumped
from .base import KEY, Syntax

QUOTE = '<|"|>'
_OPENER = "<|tool_call>"
_BARE = r'[^\s{}\[\],:"][^{}\[\],:"]*'
_BARE_KEY = re.compile(rf"(?<=[{{,])\s*+({_BARE}+):")
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(Syntax):
    """Calls such as `<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>`."""

    head: str = _OPENER + "call:{name}"
    tail: str = "<tool_call|>"
    stray_markers: tuple[str, ...] = (QUOTE, "<tool_call|>")

    @cached_property
    def openers(self) -> dict[str, str]:
        return {_OPENER: "call:"}

    def write_arguments(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            keys = sorted(arguments, key=str.lower)
            members = (f"{_key(key)}{self.write_arguments(arguments[key])}" for key in keys)
            return "{" + ",".join(members) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write_arguments, arguments)) + "]"
        return QUOTE + arguments + QUOTE if isinstance(arguments, str) else dumped(arguments)

    def read_call(self, reader: Reader, answer: Answer) -> Step[None]:
        """Rewrites the call's keys and strings as JSON while reading, then parses the result."""
        pieces: list[str] = []
        while True:
            bare, tag = yield from reader.text_until(QUOTE, self.tail)
            pieces.append(_BARE_KEY.sub(lambda key: dumped(key[1].rstrip()) + ":", bare))
            if tag != QUOTE:
                break
            text, tag = yield from reader.text_until(QUOTE)
            pieces.append(dumped(text))
        written = "".join(pieces).strip().removeprefix("call:")
        name, brace, rest = written.partition("{")
        if not answer.add_call(name.strip(), as_json(brace + rest)):
            answer.add_malformed_call(written, tag is None and reader.truncated)

    def arguments_rule(self, arguments: ArgumentRules) -> str:
        rules, grammar = arguments.rules, arguments.rules.grammar
        # Each schema's rule is named before it is defined, so that it can refer to itself.
        names: dict[str, str] = {}

        def value(schema: object) -> str:
            """Returns the name of the rule for any value of `schema`."""
            text = json.dumps(schema)
            if text not in names:
                names[text] = name = grammar.new_name()
                choices = []
                for branch in arguments.branches(schema):
                    kinds = [branch["type"]] if branch["type"] else _ALL_TYPES
                    choices += [of_type(branch | {"type": kind}) for kind in kinds]
                grammar.define(name, " | ".join(choices))
            return names[text]

        def member(key: str | None, schema: object) -> str:
            opening = f'{KEY} ":"' if key is None else rules.literal(_key(key))
            return f"{opening} {value(schema)}"

        def of_type(schema: Schema) -> str:
            """Returns the rule for a schema that has a single type."""
            if "enum" in schema and schema["type"] in ("object", "array", "boolean", "null"):
                return " | ".join(rules.literal(self.write_arguments(v)) for v in schema["enum"])
            if schema["type"] == "string":
                return f"{rules.literal(QUOTE)} {arguments.string(schema, QUOTE)}"
            if schema["type"] == "object":
                return f'"{{" {arguments.members(schema, member, ",", sorts=True)} "}}"'
            if schema["type"] == "array":
                arguments.check(schema)
                return f'"[" {_items(schema, value(schema.get("items") or {}))} "]"'
            return arguments.json(schema)

        try:
            return value(arguments.root)
        except RecursionError:
            raise InvalidRequest(
                "A schema in tools has too long a chain of references for this model's format.",
                "tools",
            ) from None


def _key(key: str) -> str:
    """Returns a key and its colon. The key is quoted only if it could not be read back bare."""
    if re.fullmatch(_BARE, key) and key == key.rstrip():
        return f"{key}:"
    return f"{QUOTE}{key}{QUOTE}:"


def _items(schema: Schema, item: str) -> str:
    """Returns the rule for an array's comma-separated items, within the schema's bounds."""
    min_items, max_items = (schema.get(key) for key in ("minItems", "maxItems"))
    if max_items == 0:
        return ""
    bounds_after_first = (
        max(each - 1, 0) if type(each) is int else None for each in (min_items, max_items)
    )
    items = item if max_items == 1 else f'{item} ("," {item}){repeats(*bounds_after_first)}'
    return items if min_items else f"({items})?"
