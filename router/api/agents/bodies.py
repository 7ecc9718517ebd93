"""Lenient parsing for agent clients, which add fields, tools and block types in each release."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, get_args

from pydantic import ConfigDict, GetCoreSchemaHandler, GetJsonSchemaHandler, GetPydanticSchema
from pydantic_core import CoreSchema, core_schema

from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.conversation import LenientBody
from ..generating import Body


class AgentBody(Body):
    """The base of the Responses and Messages bodies: unknown fields are ignored, and `n` is 1."""

    model_config = ConfigDict(extra="ignore")

    n: Literal[1] | None = None


class Other(LenientBody):
    """An item, block or tool of a type that this server does not use."""

    type: str


def _by_type(union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    """Build a schema that picks the union's member by the value's `type`, or else `Other`."""
    shapes = {shape.__name__: shape for shape in get_args(union)}
    names: dict[str | None, str] = {}
    for name, shape in shapes.items():
        field = shape.model_fields["type"]
        names |= dict.fromkeys(get_args(field.annotation), name)
        if not field.is_required():
            names[None] = name

    def choose(value: Any) -> str:
        kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        return names.get(kind if isinstance(kind, str) else None, Other.__name__)

    members = {name: handler.generate_schema(shape) for name, shape in shapes.items()}
    return core_schema.tagged_union_schema(members, choose)


def _any_of(schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
    # `Other` overlaps the rest, so `oneOf` would be wrong.
    return {"anyOf": handler(schema)["oneOf"]}


# An annotation for a union that includes `Other`. A value's `type` picks one member, so a
# validation error describes only that member.
BY_TYPE = GetPydanticSchema(_by_type, _any_of)


@contextmanager
def renamed(names: Mapping[str, str]) -> Iterator[None]:
    """Reword errors to name the client's fields, where the front end names a chat's.

    `names` maps each chat completion field to the client's name for it.
    """
    try:
        yield
    except InvalidRequest as error:
        if ours := next((name for name in names if _is_within(error.param, name)), None):
            error.message = error.message.replace(ours, names[ours], 1)
            error.param = names[ours]
        raise


def _is_within(param: str | None, field: str) -> bool:
    return f"{param}.".startswith((f"{field}.", f"{field}["))
