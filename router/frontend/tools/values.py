"""Converts arguments that a model did not write as JSON, with types taken from their schemas."""

import ast
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ..grammars.tree import Schema, target

_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_WORDS = {"true": True, "false": False, "null": None}
# How to pick the stricter of two values of a bound.
_STRICTEST: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min),
}
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
# `branches` visits at most this many subschemas, since references may form a cycle.
_MAX_STEPS = 1000


def dumped(value: object) -> str:
    """Returns a value's JSON, with non-ASCII characters unescaped."""
    return json.dumps(value, ensure_ascii=False)


def type_of(value: object) -> str:
    """Returns the JSON Schema name of a value's type."""
    return _TYPES[type(value)]


def as_json(text: str) -> str | None:
    """Returns `text` if it is JSON, or converts lax JSON or a Python literal, or returns None.

    Nothing is evaluated.
    """
    text = text.strip()
    with suppress(*_UNREADABLE):
        # NaN and Infinity are not JSON, and `int` raises `ValueError` for them.
        json.loads(text, parse_constant=int)
        return text
    for read in (json.JSONDecoder(strict=False).decode, _literal):
        with suppress(*_UNREADABLE):
            written = json.dumps(read(text), ensure_ascii=False, allow_nan=False)
            # The round trip joins surrogate pairs and replaces lone surrogates.
            return written.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return None


def json_object(members: dict[str, str]) -> str:
    """Returns the text of an object whose values are given as JSON texts."""
    return "{" + ", ".join(f"{dumped(key)}: {value}" for key, value in members.items()) + "}"


def typed(text: str, types: set[str | None]) -> str:
    """Returns the JSON of an unquoted value. Only the schema's `types` tell 42 from "42"."""
    written = None if types == {"string"} else as_json(text)
    if written is None:
        return dumped(text)
    parsed_type = type_of(json.loads(written))
    fits = parsed_type in types or None in types or (parsed_type == "integer" and "number" in types)
    is_text = ("string" in types or None in types) and (parsed_type == "string" or not fits)
    return dumped(text) if is_text else written


def types_by_argument(root: Schema) -> dict[str | None, set[str | None]]:
    """Returns the types that each argument may have.

    The key None is for arguments that the schema does not list. The type None means any type.
    """
    types: dict[str | None, set[str | None]] = {}
    for branch in branches(root, root):
        others = branch.get("additionalProperties") or {}
        for key, schema in [*properties_of(branch).items(), (None, others)]:
            types.setdefault(key, set()).update(each["type"] for each in branches(schema, root))
    types.setdefault(None, {None})
    return types


def properties_of(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Flattens a schema into its alternatives.

    Each has one `type`, which is None for any type, and no reference or union at its top level.
    """
    alternatives: list[Schema] = []
    waiting = [schema]
    for _ in range(_MAX_STEPS):
        if not waiting:
            break
        current = waiting.pop()
        if current is False:
            continue
        rest = dict(current) if isinstance(current, dict) else {}
        if isinstance(reference := rest.pop("$ref", None), str):
            referred = target(reference, root)
            waiting.append(_merged({} if referred is None else referred, rest))
        elif isinstance(parts := rest.pop("allOf", None), list) and parts:
            waiting.append(_merged(parts[0], rest | {"allOf": parts[1:]}))
        elif isinstance(parts := rest.pop("anyOf", None) or rest.pop("oneOf", None), list):
            waiting += [_merged(part, rest) for part in reversed(parts[:_MAX_STEPS])]
        else:
            alternatives += _by_type(rest)
    return alternatives


def _by_type(schema: Schema) -> Iterator[Schema]:
    """Yields a copy of the schema for each type that it allows. The type None means any."""
    named = schema.get("type")
    types = [each for each in (named if isinstance(named, list) else [named]) if each]
    values = [schema.pop("const")] if "const" in schema else schema.pop("enum", None)
    if not isinstance(values, list):
        implied = ["object" if "properties" in schema else None]
        known = [each for each in _TYPES.values() if each in types]
        yield from (schema | {"type": each} for each in known or implied)
        return
    for each in dict.fromkeys(map(type_of, values)):
        if not types or each in types or (each == "integer" and "number" in types):
            yield schema | {"type": each, "enum": [v for v in values if type_of(v) == each]}


def _merged(first: Any, second: Schema) -> Any:
    """Returns the intersection of two schemas, as one schema.

    Properties, bounds and enums are intersected. Where other keywords conflict, the second's wins.
    """
    if not isinstance(first, dict):
        return first and second
    merged = first | second
    for keyword in first.keys() & second.keys():
        values = [first[keyword], second[keyword]]
        if keyword in _STRICTEST and all(isinstance(value, int | float) for value in values):
            merged[keyword] = _STRICTEST[keyword](values)
        elif keyword == "enum" and all(isinstance(value, list) for value in values):
            in_second = set(map(dumped, second[keyword]))
            merged[keyword] = [value for value in first[keyword] if dumped(value) in in_second]
    properties = dict(properties_of(first))
    for name, schema in properties_of(second).items():
        properties[name] = {"allOf": [properties[name], schema]} if name in properties else schema
    if properties:
        merged["properties"] = properties
    if required := required_of(first) + required_of(second):
        merged["required"] = list(dict.fromkeys(required))
    return merged


class _JsonWords(ast.NodeTransformer):
    """Lets a Python literal use JSON's `true`, `false` and `null`."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


def _literal(text: str) -> Any:
    return ast.literal_eval(_JsonWords().visit(ast.parse(text, mode="eval")))
