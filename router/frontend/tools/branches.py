"""Flattens a JSON schema into alternatives, for the formats whose arguments are not JSON."""

import json
from collections.abc import Callable, Iterator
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
# How to pick the stricter of two values of a bound.
_STRICTEST: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"), min),
}
# In each group, the first keyword changes what the others mean, so they must stay in one schema.
_GROUPS = (
    ("prefixItems", "items"),
    ("patternProperties", "properties", "additionalProperties"),
    ("contains", "minContains", "maxContains"),
    ("if", "then", "else"),
)
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema"}
_MERGED_LAST = {"properties", "required", "type"}
# `branches` visits at most this many subschemas, since references may form a cycle.
_MAX_STEPS = 1000


def type_of(value: object) -> str:
    """Returns the JSON Schema name of a value's type."""
    return _TYPES[type(value)]


def properties_of(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def parts_of(branch: Schema) -> list[Schema]:
    """Returns a branch and the parts in its `allOf`. A value must match them all."""
    return [branch, *branch.get("allOf", ())]


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Flattens a schema into its alternatives.

    Each has one `type`, which is None for any type, and no reference or union at its top level.
    Its `allOf`, if it has one, holds the keywords that could not be merged, such as a second
    `pattern`.
    """
    alternatives: list[Schema] = []
    # Each entry is what has been merged so far, and the schemas that must hold as well.
    waiting: list[tuple[Schema, list[Any]]] = [({}, [schema])]
    for _ in range(_MAX_STEPS):
        if not waiting:
            break
        merged, (current, *unmerged) = waiting.pop()
        if current is False:
            continue
        rest = dict(current) if isinstance(current, dict) else {}
        if isinstance(reference := rest.pop("$ref", None), str):
            waiting.append((merged, [target(reference, root), rest, *unmerged]))
        elif isinstance(parts := rest.pop("allOf", None), list):
            waiting.append((merged, [*parts[:_MAX_STEPS], rest, *unmerged]))
        elif isinstance(parts := rest.pop("anyOf", None) or rest.pop("oneOf", None), list):
            unmerged = [rest, *unmerged] if rest else unmerged
            waiting += [(merged, [part, *unmerged]) for part in reversed(parts[:_MAX_STEPS])]
        elif unmerged:
            waiting.append((_merged(merged, rest), unmerged))
        else:
            alternatives += _by_type(_merged(merged, rest))
    return alternatives


def _by_type(schema: Schema) -> Iterator[Schema]:
    """Yields a copy of the schema for each type that it allows. The type None means any."""
    types = _types_of(schema)
    values = schema.get("enum")
    if not isinstance(values, list):
        implied = ["object" if "properties" in schema else None]
        known = [each for each in _TYPES.values() if each in types]
        yield from (schema | {"type": each} for each in known or implied)
        return
    for each in dict.fromkeys(map(type_of, values)):
        if not types or _allows(types, each):
            yield schema | {"type": each, "enum": [v for v in values if type_of(v) == each]}


def _types_of(schema: Schema) -> list[Any]:
    named = schema.get("type")
    return [each for each in (named if isinstance(named, list) else [named]) if each]


def _allows(types: list[Any], name: Any) -> bool:
    return name in types or (name == "integer" and "number" in types)


def _merged(first: Schema, second: Schema) -> Schema:
    """Returns the intersection of a merged schema and a schema without references or unions."""
    second = dict(second)
    if "const" in second:
        first = _merged(first, {"enum": [second.pop("const")]})
    if not first:
        return second
    first = dict(first)
    apart = first.pop("allOf", [])  # the schemas that hold what cannot be merged
    for group in _GROUPS:
        shares_group = not (first.keys().isdisjoint(group) or second.keys().isdisjoint(group))
        if shares_group and (group[0] in first or group[0] in second):
            apart = [*apart, _split_off(first, group), _split_off(second, group)]
    merged = first | second
    for keyword in sorted((first.keys() & second.keys()) - _ANNOTATIONS - _MERGED_LAST):
        both = _intersection(keyword, first[keyword], second[keyword])
        if both is None:
            both = first[keyword]
            apart = [*apart, {keyword: second[keyword]}]
        merged[keyword] = both
    if "properties" in merged:
        merged["properties"] = _merged_properties(first, second)
    if required := required_of(first) + required_of(second):
        merged["required"] = list(dict.fromkeys(required))
    if (first_types := _types_of(first)) and (second_types := _types_of(second)):
        merged["type"] = [
            name
            for name in _TYPES.values()
            if _allows(first_types, name)
            and _allows(second_types, name)
            and name in first_types + second_types
        ]
        if not merged["type"]:
            merged["enum"] = []
    if apart:
        merged["allOf"] = apart
    return merged


def _split_off(schema: Schema, group: tuple[str, ...]) -> Schema:
    """Moves a group of keywords to a new schema. `properties` holds by itself, so it stays too."""
    moved = {keyword: schema.pop(keyword) for keyword in group if keyword in schema}
    if "properties" in moved:
        schema["properties"] = moved["properties"]
    return moved


def _intersection(keyword: str, first: Any, second: Any) -> Any:
    """Returns the value of a keyword that demands both values, or None if there is none."""
    if keyword == "enum" and isinstance(first, list) and isinstance(second, list):
        in_second = set(map(_canonical, second))
        return [value for value in first if _canonical(value) in in_second]
    if keyword in _STRICTEST and isinstance(first, int | float) and isinstance(second, int | float):
        return _STRICTEST[keyword]([first, second])
    if keyword in ("items", "additionalProperties"):
        return _both(first, second)
    return first if first == second else None


def _merged_properties(first: Schema, second: Schema) -> dict[str, Any]:
    """Merges `properties`. Where only one schema lists a name, the other's default applies."""
    sides = [
        (properties_of(each), each.get("additionalProperties", True)) for each in (first, second)
    ]
    return {
        name: _both(*(listed.get(name, unlisted) for listed, unlisted in sides))
        for name in properties_of(first) | properties_of(second)
    }


def _both(first: Any, second: Any) -> Any:
    """Returns a subschema that demands both."""
    if first is False or second is True:
        return first
    if second is False or first is True:
        return second
    return {"allOf": [first, second]}


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
