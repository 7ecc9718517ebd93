"""Makes every parameter of a tool reach the prompt, under a template that would lose some.

Most templates print a schema as JSON. Some rewrite it in their own notation, and drop what that
has no form for, such as a `$ref`. To find out what, the tools are rendered with a numbered tracer
in place of each name and text. The parameters that lose a tracer are then written as JSON at the
end of their tool's description. A tool that loses nothing stays as the template renders it.
"""

import re
from collections.abc import Callable
from typing import Any

from ..tools.values import dumped

Tool = dict[str, Any]  # as chat templates take it
Render = Callable[[list[Tool]], str]  # returns an empty string if the template fails

_TRACER = re.compile(r"qz(\d+)zq")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_BRANCHES = ("anyOf", "oneOf", "allOf", "prefixItems")
_INNER_SCHEMAS = ("items", "additionalProperties")
# A template may mistake a parameter of such a name for the keyword, so these names are kept.
_KEYWORDS = {"description", "type", "properties", "required", "nullable", "items", "enum", "title"}
_BASIC_TYPES = ("string", "number", "integer", "boolean")
# These describe the whole object, so they would mislead beside only some of its properties.
_OF_THE_WHOLE = ("$schema", "title", "type", "properties", "required", "additionalProperties")

_LEAF = {"type": "string", "description": "A text.", "enum": ["a"]}
_NESTED = {"type": "object", "properties": {"a": _LEAF}}
_HARD_PROPERTIES = {
    **dict.fromkeys(_KEYWORDS, _LEAF),
    "nested": {"type": "object", "properties": {"a": _NESTED}},
    "listed": {"type": "array", "items": _NESTED},
    "referred": {"$ref": "#/$defs/Nested"},
    "either": {"anyOf": [_NESTED, {"type": "null"}]},
    "optional": {"type": ["integer", "null"], "enum": [1]},
    "unknown": {"type": "null"},
    "anything": True,
}
_HARD_SCHEMA = {"type": "object", "properties": _HARD_PROPERTIES, "$defs": {"Nested": _NESTED}}


def loses_parameters(render: Render) -> bool:
    """Returns whether a template loses a part of any schema, going by a difficult one."""
    tool = {"type": "function", "function": {"name": "f", "parameters": _HARD_SCHEMA}}
    return with_every_parameter([tool], render) != [tool]


def with_every_parameter(tools: list[Tool], render: Render) -> list[Tool]:
    """Returns the tools, changed so that the template shows all their parameters."""
    tracers = _Tracers()
    prompt = render([tracers.tool(index, tool) for index, tool in enumerate(tools)])
    if not prompt and len(tools) > 1:  # Find out at which tools the template fails.
        return [with_every_parameter([tool], render)[0] for tool in tools]
    if not prompt:
        return list(map(_flattened, tools))
    lost = tracers.lost_from(prompt)
    return [
        _described(tool, lost[index]) if index in lost else tool for index, tool in enumerate(tools)
    ]


class _Tracers:
    """Puts tracers in tools, and remembers the tool and top-level parameter of each."""

    def __init__(self) -> None:
        self._owners: list[tuple[int, str | None]] = []  # None is for a part such as `$defs`
        self._owner: tuple[int, str | None] = (0, None)

    def tool(self, index: int, tool: Tool) -> Tool:
        schema = tool["function"].get("parameters") or {}
        self._owner = (index, None)
        traced = self._schema(schema | {"properties": {}, "description": ""})
        for name, value in _properties(schema).items():
            self._owner = (index, name)
            traced["properties"] |= self._named({name: value})
        return _with_fields(tool, description="", parameters={"type": "object"} | traced)

    def lost_from(self, prompt: str) -> dict[int, set[str | None]]:
        """Returns the parameters that have lost a tracer, by their tool's index."""
        shown = set(_TRACER.findall(prompt))
        lost: dict[int, set[str | None]] = {}
        for number, (index, name) in enumerate(self._owners):
            if str(number) not in shown:
                lost.setdefault(index, set()).add(name)
        return lost

    def _new(self) -> str:
        self._owners.append(self._owner)
        return f"qz{len(self._owners) - 1}zq"

    def _named(self, schemas: dict[str, Any]) -> dict[str, Any]:
        return {
            name if name in _KEYWORDS else self._new(): self._schema(schema, name in _KEYWORDS)
            for name, schema in schemas.items()
        }

    def _schema(self, schema: Any, needs_tracer: bool = False) -> Any:
        """Returns a schema with tracers. `needs_tracer` adds one if it has no name to hold one."""
        if not isinstance(schema, dict):
            return {"description": self._new()} if needs_tracer else schema
        traced = {keyword: self._value(keyword, value) for keyword, value in schema.items()}
        if needs_tracer or schema.get("description"):
            traced["description"] = self._new()
        return traced

    def _value(self, keyword: str, value: Any) -> Any:
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            return self._named(value)
        if keyword in (*_BRANCHES, "items") and isinstance(value, list):
            return [self._schema(branch, needs_tracer=True) for branch in value]
        if keyword in _INNER_SCHEMAS:
            return self._schema(value)
        if keyword == "enum" and isinstance(value, list):
            return [self._new() for _ in value]
        return self._new() if keyword in ("$ref", "const") else value


def _described(tool: Tool, lost: set[str | None]) -> Tool:
    """Adds the schemas of the `lost` parameters to the tool's description."""
    schema = tool["function"].get("parameters") or {}
    part: dict[str, Any] = {}
    if properties := {name: each for name, each in _properties(schema).items() if name in lost}:
        part["properties"] = properties
    part |= {keyword: value for keyword, value in schema.items() if keyword not in _OF_THE_WHOLE}
    if isinstance(others := schema.get("additionalProperties"), dict):
        part["additionalProperties"] = others
    note = f"These parameters in full, as JSON Schema: {dumped(part)}"
    return _with_fields(
        tool, description=f"{tool['function'].get('description', '')} {note}".lstrip()
    )


def _flattened(tool: Tool) -> Tool:
    """Returns a tool at which the template fails, with its whole schema in its description."""
    schema = tool["function"].get("parameters") or {}
    properties = {
        name: {"type": _basic_type(each), "description": ""}
        for name, each in _properties(schema).items()
    }
    flat = {"type": "object", "properties": properties}
    if isinstance(required := schema.get("required"), list):
        flat["required"] = required
    return _with_fields(_described(tool, {*properties}), parameters=flat)


def _basic_type(schema: Any) -> str:
    given = schema.get("type") if isinstance(schema, dict) else None
    types = given if isinstance(given, list) else [given]
    return next((each for each in types if each in (*_BASIC_TYPES, "array")), "object")


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _with_fields(tool: Tool, **fields: Any) -> Tool:
    return tool | {"function": tool["function"] | fields}
