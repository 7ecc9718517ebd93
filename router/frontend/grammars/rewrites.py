"""Rewrites JSON Schema keywords that llguidance lacks in terms of those that it has.

A rewrite may rule out some valid answers, as a fixed order of properties does. It never lets in one
that the schema forbids. Each rewrite takes the keyword's value, the schema that holds it and the
root. It returns the keywords that replace it, or None if it has no replacement.
"""

import json
from collections.abc import Callable
from typing import Any

from .tree import Schema, target

_UUID = r"^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_FORMATS: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)},
    **{name: {"pattern": _BASE64} for name in ("base64", "byte")},
    **{name: {"format": "uri"} for name in ("url", "uri-reference", "iri", "iri-reference")},
    **{name: {} for name in ("path", "binary", "password", "float", "double")},
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    "int64": {"minimum": -(2**53), "maximum": 2**53},
    "guid": {"format": "uuid"},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "json-pointer": {"pattern": r"^(/([^~/]|~[01])*)*$"},
}
_DEFINED_BY_PATTERN = {  # zod sends these formats together with a pattern that defines them
    *("base64url", "cidrv4", "cidrv6", "cuid", "cuid2", "e164", "ends_with", "hex", "includes"),
    *("ksuid", "lowercase", "nanoid", "starts_with", "ulid", "uppercase", "xid"),
}
_PATTERNS = {  # substitutes for pydantic's Decimal and zod's email, which use look-ahead
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^-?\d+(\.\d+)?$",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$": r"^[\w+-]+(\.[\w+-]+)*@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$",
}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}
_ANNOTATIONS = {"title", "description"}
_MAX_DEPENDENCIES = 4  # each doubles the alternatives
_LARGEST_BOUND = 2**53


def rewritten(schema: Schema, root: Schema) -> Schema:
    """Returns a schema with its own keywords rewritten, but not those of its subschemas."""
    result = dict(schema)
    for keyword, rewrite in _REWRITES.items():
        if keyword not in result:
            continue
        replacement = rewrite(result[keyword], result, root)
        if replacement is not None:
            del result[keyword]
            result = _joined(result, replacement)
    return result


def _joined(schema: Schema, other: Schema) -> Schema:
    """Returns a schema that requires both, using `allOf` if they share a keyword."""
    if schema.keys().isdisjoint(other):
        return schema | other
    return schema | {"allOf": [*_listed(schema.get("allOf")), other]}


def _listed(value: Any) -> list:
    return value if isinstance(value, list) else []


def _format(name: Any, schema: Schema, _: Schema) -> Schema | None:
    if not isinstance(name, str):
        return None
    return {} if name in _DEFINED_BY_PATTERN and "pattern" in schema else _FORMATS.get(name)


def _pattern(pattern: Any, *_: Schema) -> Schema | None:
    known = _PATTERNS.get(pattern) if isinstance(pattern, str) else None
    return {"pattern": known} if known else None


def _bound(keyword: str, sign: int) -> Callable[..., Schema | None]:
    """Returns a rewrite that clamps a huge `minimum` or `maximum` to what llguidance accepts."""

    def clamp(value: Any, *_: Schema) -> Schema | None:
        beyond = isinstance(value, float) and sign * value > _LARGEST_BOUND
        return {keyword: sign * _LARGEST_BOUND} if beyond else None

    return clamp


def _unique_items(wanted: Any, schema: Schema, _: Schema) -> Schema | None:
    return {} if not wanted or schema.get("maxItems") in (0, 1) else None


def _not(refused: Any, *_: Schema) -> Schema | None:
    """Rewrites the two simple negations: of one required property, and of everything."""
    match refused:
        case {"required": [str(name)]} if len(refused) == 1:
            return {"properties": {name: False}}
    return {"enum": []} if refused in ({}, True) else None


def _property_names(names: Any, schema: Schema, root: Schema) -> Schema | None:
    """Rewrites `propertyNames` as the `properties` or `patternProperties` of a closed object."""
    names = _followed(names, root)
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return {} if names is True else None
    rules = {k: v for k, v in rewritten(names, root).items() if k not in {"type", *_ANNOTATIONS}}
    if not rules:
        return {}
    if "properties" in schema or "patternProperties" in schema:
        return None
    closed = {"additionalProperties": False}
    value = schema.get("additionalProperties", True)
    match rules:
        case {"enum": list(listed)} if len(rules) == 1:
            return closed | {"properties": dict.fromkeys(map(str, listed), value)}
        case {"pattern": str(pattern)} if len(rules) == 1:
            return closed | {"patternProperties": {pattern: value}}
        case _ if rules.keys() <= {"minLength", "maxLength"}:
            length = f"{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}"
            return closed | {"patternProperties": {rf"^[\s\S]{length}$": value}}
    return None


def _unevaluated(value: Any, schema: Schema, _: Schema) -> Schema | None:
    if value is True or "additionalProperties" in schema:
        return {}
    return {"additionalProperties": value} if _COMBINERS.isdisjoint(schema) else None


def _dependencies(by_name: Any, *_: Schema) -> Schema | None:
    """Rewrites each dependency as: either the property is absent, or its schema holds."""
    if not isinstance(by_name, dict) or len(by_name) > _MAX_DEPENDENCIES:
        return None
    implied = {
        name: {"required": dependency} if isinstance(dependency, list) else dependency
        for name, dependency in by_name.items()
    }
    either = [
        {"anyOf": [{"properties": {name: False}}, dependency]}
        for name, dependency in implied.items()
    ]
    return {"allOf": either} if either else {}


def _tagged_union(branches: Any, _: Schema, root: Schema) -> Schema | None:
    """Rewrites `oneOf` as `anyOf`, if one property's value tells its objects apart.

    Such objects cannot overlap, once that property is required.
    """
    objects = [_followed(branch, root) for branch in _listed(branches)]
    if not objects or not all(
        isinstance(each, dict) and each.get("type") == "object" for each in objects
    ):
        return None
    members = [each.get("properties") for each in objects]
    if not all(isinstance(each, dict) for each in members):
        return None
    for name in members[0]:
        tags = [_tags(_followed(each.get(name), root)) for each in members]
        if all(tags) and sum(map(len, tags)) == len(set().union(*tags)):
            return {"anyOf": branches, "required": [name]}
    return None


def _tags(schema: Any) -> set[str]:
    """Returns the JSON of each value that a `const` or `enum` allows."""
    if not isinstance(schema, dict):
        return set()
    values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    return {json.dumps(value) for value in values}


def _followed(schema: Any, root: Schema) -> Any:
    """Returns the target of a schema that is only a reference, or else the schema itself."""
    if isinstance(schema, dict) and schema.keys() - _ANNOTATIONS == {"$ref"}:
        return target(schema["$ref"], root)
    return schema


_REWRITES: dict[str, Callable[[Any, Schema, Schema], Schema | None]] = {
    "format": _format,
    "pattern": _pattern,
    "minimum": _bound("minimum", -1),
    "maximum": _bound("maximum", 1),
    "uniqueItems": _unique_items,
    "unevaluatedProperties": _unevaluated,
    "propertyNames": _property_names,
    "not": _not,
    "dependencies": _dependencies,
    "dependentRequired": _dependencies,
    "dependentSchemas": _dependencies,
    "oneOf": _tagged_union,
}
