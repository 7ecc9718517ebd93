"""Converts arguments that a model did not write as JSON, with types taken from their schemas."""

import ast
import json
from contextlib import suppress
from typing import Any

from ..grammars.tree import Schema
from .branches import branches, properties_of, type_of

_WORDS = {"true": True, "false": False, "null": None}
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def dumped(value: object) -> str:
    """Returns a value's JSON, with non-ASCII characters unescaped."""
    return json.dumps(value, ensure_ascii=False)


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


class _JsonWords(ast.NodeTransformer):
    """Lets a Python literal use JSON's `true`, `false` and `null`."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


def _literal(text: str) -> Any:
    return ast.literal_eval(_JsonWords().visit(ast.parse(text, mode="eval")))
