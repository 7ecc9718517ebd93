"""Finds the most of a schema that can be enforced, and names the rest."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ....workers.common.llguidance_stack import on_deep_stack
from .checking import problem_of
from .rewrites import rewritten
from .tree import Schema, target, transformed, with_children

_UNSATISFIABLE = "Unsatisfiable schema"
_NAMES = {"$schema", "$id", "id", "$anchor"}  # these demand nothing of an answer
_OF_ONE_LEVEL = (  # the type is first, since the meaning of the others depends on it
    *("type", "const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("multipleOf", "minLength", "maxLength", "pattern", "format", "allOf", "anyOf"),
    *("prefixItems", "items", "additionalItems", "minItems", "maxItems", "uniqueItems"),
    *("contains", "minContains", "maxContains", "unevaluatedItems", "properties", "required"),
    *("additionalProperties", "minProperties", "maxProperties", "propertyNames", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties", "not", "if", "then"),
    *("else", "$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
)
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_PATTERN_PART = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


class Enforceable(NamedTuple):
    schema: Schema
    unenforced: dict[str, str]  # why, by keyword
    problem: str | None = None  # if not even `schema` can be enforced


def enforceable(schema: Schema) -> Enforceable:
    """A schema that llguidance takes as it is comes back unchanged."""
    return on_deep_stack(partial(_Relaxation().run, schema))


class _Relaxation:
    def __init__(self) -> None:
        self._unenforced: dict[str, str] = {}

    def run(self, schema: Schema) -> Enforceable:
        if "x-guidance" in schema:
            schema = _without({"x-guidance"}, schema)
            self._unenforced["x-guidance"] = "it is not supported"
        if _problem(schema):
            root = schema
            schema = transformed(root, lambda level: self._keep_what_works(rewritten(level, root)))
        problem = _problem(schema)
        for keyword, relax in _last_resorts(schema).items():
            if problem and _UNSATISFIABLE not in problem:
                relaxed = transformed(schema, relax)
                if (next_problem := _problem(relaxed)) != problem:
                    self._unenforced |= {keyword: problem} if keyword else {}
                    schema, problem = relaxed, next_problem
        return Enforceable(schema, self._unenforced, problem)

    def _keep_what_works(self, level: Schema) -> Schema:
        own = with_children({k: level[k] for k in _OF_ONE_LEVEL if k in level}, lambda _: True)
        if not _refusal(own):
            return level
        kept: Schema = {}
        level = dict(level)
        for keyword in own:
            if reason := _refusal(kept | {keyword: own[keyword]}):
                self._unenforced.setdefault(keyword, reason)
                value = level.pop(keyword)
                if keyword == "pattern" and isinstance(value, str):
                    looser = {keyword: _without_look_around(value)}
                    level |= {} if _refusal(kept | looser) else looser
            else:
                kept[keyword] = own[keyword]
        return level


def _last_resorts(root: Schema) -> dict[str, Callable[[Schema], Schema]]:
    """For what fails only in combination. Each is tried on all levels at once, mildest first."""

    def without_lost_reference(level: Schema) -> Schema:
        return _without({"$ref"}, level) if target(level.get("$ref"), root) is None else level

    dropped = ("minProperties", "maxProperties", "allOf")
    return {
        "": partial(_without, _NAMES),
        "$ref": without_lost_reference,
        "oneOf": _as_any_of,
        "patternProperties": _without_patterns,
        **{keyword: partial(_without, {keyword}) for keyword in dropped},
    }


def _as_any_of(level: Schema) -> Schema:
    if "oneOf" not in level or "anyOf" in level:
        return _without({"oneOf"}, level)
    return {"anyOf" if keyword == "oneOf" else keyword: value for keyword, value in level.items()}


def _without_patterns(level: Schema) -> Schema:
    """Without its patterns, `additionalProperties` would govern more names than it should."""
    if "patternProperties" not in level:
        return level
    return _without({"patternProperties", "additionalProperties"}, level)


def _without(keywords: set[str], level: Schema) -> Schema:
    return {keyword: value for keyword, value in level.items() if keyword not in keywords}


def _without_look_around(pattern: str) -> str:
    kept, depth = [], 0
    for part in _PATTERN_PART.findall(pattern):
        if _LOOK_AROUND.fullmatch(part) or (depth and part == "("):
            depth += 1
        elif depth:
            depth -= part == ")"
        else:
            kept.append(part)
    return "".join(kept)


def _problem(schema: Schema) -> str | None:
    return problem_of(json.dumps({"grammars": [{"json_schema": schema}]}))


def _refusal(schema: Schema) -> str | None:
    """A part that no value can satisfy is enforced by leaving it out of the answer."""
    problem = _problem(schema)
    return None if problem and _UNSATISFIABLE in problem else problem
