"""Gemma's calls: JSON with bare keys, in order, and a token for quotes."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .....workers.common.protocol.errors import InvalidRequest
from ..answer import Answer
from ..reader import Reader, Step
from ..rules import Arguments, repeats
from ..values import Schema, as_json, dumped
from .base import KEY, Syntax

QUOTE = '<|"|>'
_OPENER = "<|tool_call>"
_BARE = r'[^\s{}\[\],:"][^{}\[\],:"]*'
_BARE_KEY = re.compile(rf"(?<=[{{,])\s*+({_BARE}+):")
_ANY = ("string", "number", "boolean", "null", "array", "object")


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(Syntax):
    head: str = _OPENER + "call:{name}"
    tail: str = "<tool_call|>"
    strays: tuple[str, ...] = (QUOTE, "<tool_call|>")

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
        if not answer.call(name.strip(), as_json(brace + rest)):
            answer.garbled(written, tag is None and reader.cut)

    def arguments_rule(self, arguments: Arguments) -> str:
        rules, grammar = arguments.rules, arguments.rules.grammar
        names: dict[str, str] = {}  # of each schema's rule, which may refer to itself

        def value(schema: object) -> str:
            if (text := json.dumps(schema)) not in names:
                names[text] = name = grammar.new_name()
                choices = [
                    of_type(each | {"type": kind})
                    for each in arguments.branches(schema)
                    for kind in ([each["type"]] if each["type"] else _ANY)
                ]
                grammar.define(name, " | ".join(choices))
            return names[text]

        def member(key: str | None, schema: object) -> str:
            opening = f'{KEY} ":"' if key is None else rules.literal(_key(key))
            return f"{opening} {value(schema)}"

        def of_type(schema: Schema) -> str:
            if "enum" in schema:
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
    return (
        f"{key}:" if re.fullmatch(_BARE, key) and key == key.rstrip() else f"{QUOTE}{key}{QUOTE}:"
    )


def _items(schema: Schema, item: str) -> str:
    least, most = (schema.get(key) for key in ("minItems", "maxItems"))
    if most == 0:
        return ""
    fewer = (max(each - 1, 0) if type(each) is int else None for each in (least, most))
    items = item if most == 1 else f'{item} ("," {item}){repeats(*fewer)}'
    return items if least else f"({items})?"
