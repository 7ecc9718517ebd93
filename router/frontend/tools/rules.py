"""The pieces of which the grammars of calls are made."""

import json
import re
from collections.abc import Callable

from llguidance import regex_to_lark

from ..conversation import Function
from ..grammars.builder import GrammarBuilder
from .markers import Markers
from .values import Schema, branches, dumped, properties_of, required_of

_BLANKS = {"{id}": "/[A-Za-z0-9]{9}/", "{index}": "/[0-9]{1,4}/"}
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_HOST = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*"
_BYTE = r"(25[0-5]|(2[0-4]|1[0-9]|[1-9]?)[0-9])"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_BEYOND_MARKUP = (  # keywords that only a value written as JSON can be held to
    *("not", "if", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "prefixItems", "contains", "uniqueItems"),
)


class Rules:
    """llguidance matches an added token only by its id, never by its text."""

    def __init__(self, grammar: GrammarBuilder, markers: Markers) -> None:
        self.grammar, self._markers = grammar, markers

    def either(self, choices: list[str]) -> str:
        return self.grammar.rule(" | ".join(choices))

    def literal(self, text: str) -> str:
        """Its lexer never backs up, so what is written in one go must be given in one go."""
        parts: list[str] = []
        for place, part in enumerate(self._markers.split(text)):
            if place % 2:
                parts.append(f"<[{self._markers.ids[part]}]>")
            else:
                pieces = filter(None, re.split(r"(\{id\}|\{index\})", part))
                parts += (_BLANKS.get(piece) or dumped(piece) for piece in pieces)
        return " ".join(parts)

    def text_until(self, marker: str, text: str = "TEXT") -> str:
        """Text of this terminal, up to the first `marker` and with it."""
        spelled, *tokens = self._markers.split(marker)
        if not tokens:
            return self.grammar.rule(f"{text} {dumped(marker)}", "[lazy]")
        start = self.grammar.terminal(f"{text} {dumped(spelled)}") if spelled else text
        return f"{start} {self.literal(''.join(tokens))}"

    def text_without(self, marker: str, text: str = "TEXT") -> str:
        spelled, *tokens = self._markers.split(marker)
        if tokens:
            return text
        return self.grammar.terminal(f"{text} & ~(TEXT {dumped(spelled)} TEXT)")


class Arguments:
    """The rules for one function's arguments, from its schema."""

    def __init__(self, rules: Rules, function: Function) -> None:
        self.rules, self._grammar = rules, rules.grammar
        self._strict, self._whose = bool(function.strict), f" of {function.name}"
        root: Schema = {"type": "object"} | (function.parameters or {"properties": {}})
        if _lists_all_its_arguments(root):
            root["additionalProperties"] = False
        self.root = self._grammar.enforceable(
            root, "tools", self._strict, self._whose, otherwise={"type": "object"}
        )

    def branches(self, schema: object) -> list[Schema]:
        return branches(schema, self.root)

    def json(self, schema: Schema) -> str:
        """A value that is written as JSON: all the arguments, or one."""
        if schema is not self.root and '"$ref": "#' in json.dumps(schema):
            text = json.dumps(schema | {"$defs": {"root": self.root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._grammar.json(schema, "tools", self._whose)

    def string(self, schema: Schema, closer: str, text: str = "TEXT") -> str:
        """A string that is written as it is, and the marker that ends it."""
        self.check(schema)
        self._grammar.count(schema, "tools")
        if "enum" in schema:
            return self.rules.either([self.rules.literal(each + closer) for each in schema["enum"]])
        routing_requests = [text]
        if "minLength" in schema or "maxLength" in schema:
            routing_requests.append(
                f"/(?s:.){repeats(schema.get('minLength'), schema.get('maxLength'))}/"
            )
        if isinstance(pattern := schema.get("pattern"), str):
            routing_requests.append(_regex(_found_anywhere(pattern)))
        if (name := str(schema.get("format"))) in _STRING_FORMATS:
            routing_requests.append(_regex(_STRING_FORMATS[name]))
        elif "format" in schema:
            self._unenforced("format", f"the format {name[:80]}")
        text = self._grammar.terminal(" & ".join(routing_requests))
        return self.rules.text_until(closer, self.rules.text_without(closer.strip(), text))

    def members(
        self,
        schema: Schema,
        member: Callable[[str | None, object], str],
        separator: str = "",
        sorts: bool = False,
    ) -> str:
        """An object's members in order, each by `member`. A key of None is one not listed."""
        self.check(schema)
        required = dict.fromkeys(required_of(schema), True)
        listed = dict(properties_of(schema))
        listed |= {name: {} for name in required if name not in listed}
        self._grammar.count({"properties": dict.fromkeys(listed, True)}, "tools")
        comma, rule = separator and dumped(separator), self._grammar.rule
        some, more = None, ""  # rules for the members from here on: before any, and after one
        if others := schema.get("additionalProperties", not listed):
            other = rule(member(None, others))
            if listed:  # or else a listed key could come again, with any value
                self._unenforced("additionalProperties", "additionalProperties beside properties")
            more = rule(f"({comma} {other})*")
            some = f"{other} {more}"
        for key in reversed(sorted(listed, key=str.lower) if sorts else listed):
            if listed[key] is False:
                continue
            own = rule(member(key, listed[key]))
            some = rule(f"{own} {more}" + (f" | {some}" if some and key not in required else ""))
            more = rule(f"({comma} {own}){'' if key in required else '?'} {more}")
        return "" if some is None else some if required else f"({some})?"

    def check(self, schema: Schema) -> None:
        for keyword in _BEYOND_MARKUP:
            if schema.get(keyword):
                self._unenforced(keyword, f"the keyword {keyword}")

    def _unenforced(self, keyword: str, what: str) -> None:
        reason = f"{what} is not supported in this model's tool format"
        self._grammar.leave_out(keyword, reason, "tools", self._strict, self._whose)


def repeats(least: object, most: object) -> str:
    bounds = (each if type(each) is int else "" for each in (least or 0, most))
    return "{" + ",".join(map(str, bounds)) + "}"


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, use_ascii='dw')}/"


def _found_anywhere(pattern: str) -> str:
    """JSON Schema searches for a pattern, where a terminal has to match whole."""
    starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = pattern[starts : len(pattern) - ends]
    return f"{'' if starts else '(?s:.*)'}({inner}){'' if ends else '(?s:.*)'}"


def _lists_all_its_arguments(schema: Schema) -> bool:
    """Then no others are allowed: JSON Schema would let a model invent some."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _PLAIN_OBJECT
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )
