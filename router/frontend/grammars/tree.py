"""Traverses and transforms the subschemas of a JSON schema."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_HOLD_ONE_OR_A_LIST = {
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "items",
    "oneOf",
    "prefixItems",
}
_HOLD_BY_NAME = {"$defs", "definitions", "patternProperties", "properties"}


def with_children(schema: Schema, change: Callable[[Schema], Any]) -> Schema:
    """Returns a copy with `change` applied to each direct subschema that can be enforced."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, dict) else value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_ONE_OR_A_LIST:
            copy[keyword] = changed(value)
        elif keyword in _HOLD_BY_NAME and isinstance(value, dict):
            copy[keyword] = {name: changed(each) for name, each in value.items()}
    return copy


def transformed(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Applies `change` at every depth, from the root down, so that it may add subschemas."""
    return with_children(change(schema), lambda child: transformed(child, change))


def target(reference: object, root: Schema) -> Any:
    """Returns what a `$ref` within the document points to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        name = step.replace("~1", "/").replace("~0", "~")
        node = node.get(name) if isinstance(node, dict) else None
    return node
