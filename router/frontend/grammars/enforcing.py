"""Relaxes a JSON schema until llguidance can enforce it, and names the keywords left out.

A `level` is one schema object, considered without the subschemas inside it.
"""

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
_IDENTIFIERS = {"$schema", "$id", "id", "$anchor"}  # these demand nothing of an answer
# "type" comes first, since the meaning of the others depends on it.
_LEVEL_KEYWORDS = """
    type const enum minimum maximum exclusiveMinimum exclusiveMaximum
    multipleOf minLength maxLength pattern format allOf anyOf
    prefixItems items additionalItems minItems maxItems uniqueItems
    contains minContains maxContains unevaluatedItems properties required
    additionalProperties minProperties maxProperties propertyNames dependencies
    dependentRequired dependentSchemas unevaluatedProperties not if then
    else $dynamicRef $dynamicAnchor $recursiveRef $recursiveAnchor
""".split()  # noqa: SIM905
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_PATTERN_PART = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


class Enforceable(NamedTuple):
    """A relaxed schema, and what was lost in relaxing it."""

    schema: Schema
    unenforced: dict[str, str]  # the reason for each keyword that was left out
    problem: str | None = None  # llguidance's error, if not even `schema` can be enforced


def enforceable(schema: Schema) -> Enforceable:
    """Returns as much of a schema as can be enforced. One that compiles is unchanged."""
    return on_deep_stack(partial(_Relaxation().run, schema))


class _Relaxation:
    """Relaxes one schema: first level by level, and then by the `_last_resorts`."""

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
                next_problem = _problem(relaxed)
                if next_problem != problem:
                    if keyword:
                        self._unenforced[keyword] = problem
                    schema, problem = relaxed, next_problem
        return Enforceable(schema, self._unenforced, problem)

    def _keep_what_works(self, level: Schema) -> Schema:
        """Returns `level` without the keywords that llguidance refuses.

        Keywords are added one at a time, with every subschema replaced by `true`.
        """
        shallow = with_children(
            {k: level[k] for k in _LEVEL_KEYWORDS if k in level}, lambda _: True
        )
        if not _refusal(shallow):
            return level
        kept: Schema = {}
        level = dict(level)
        for keyword in shallow:
            if reason := _refusal(kept | {keyword: shallow[keyword]}):
                self._unenforced.setdefault(keyword, reason)
                value = level.pop(keyword)
                if keyword == "pattern" and isinstance(value, str):
                    looser = {keyword: _without_look_around(value)}
                    if not _refusal(kept | looser):
                        level |= looser
            else:
                kept[keyword] = shallow[keyword]
        return level


def _last_resorts(root: Schema) -> dict[str, Callable[[Schema], Schema]]:
    """Returns the relaxations for keywords that fail only in combination, mildest first.

    Each is applied to all levels at once. Its key is the keyword that it gives up, if any.
    """

    def without_lost_reference(level: Schema) -> Schema:
        return _without({"$ref"}, level) if target(level.get("$ref"), root) is None else level

    dropped = ("minProperties", "maxProperties", "allOf")
    return {
        "": partial(_without, _IDENTIFIERS),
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
    """Drops `patternProperties`, and with it `additionalProperties`.

    Left alone, the latter would govern more names than it should.
    """
    if "patternProperties" not in level:
        return level
    return _without({"patternProperties", "additionalProperties"}, level)


def _without(keywords: set[str], level: Schema) -> Schema:
    return {keyword: value for keyword, value in level.items() if keyword not in keywords}


def _without_look_around(pattern: str) -> str:
    """Removes a pattern's look-ahead and look-behind groups."""
    kept, depth = [], 0
    for part in _PATTERN_PART.findall(pattern):
        if _LOOK_AROUND.fullmatch(part) or (depth and part == "("):
            depth += 1
        elif depth:
            if part == ")":
                depth -= 1
        else:
            kept.append(part)
    return "".join(kept)


def _problem(schema: Schema) -> str | None:
    return problem_of(json.dumps({"grammars": [{"json_schema": schema}]}))


def _refusal(schema: Schema) -> str | None:
    """Returns llguidance's error for a subschema, unless it is merely unsatisfiable.

    A part that no value can satisfy is enforced by leaving it out of the answer.
    """
    problem = _problem(schema)
    return None if problem and _UNSATISFIABLE in problem else problem
