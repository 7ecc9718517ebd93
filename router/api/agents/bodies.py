"""Reading the bodies of clients that add fields, tools and kinds of block with each release."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, get_args

from pydantic import ConfigDict, GetCoreSchemaHandler, GetJsonSchemaHandler, GetPydanticSchema
from pydantic_core import CoreSchema, core_schema

from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.conversation import LenientBody
from ..generating import Body


class AgentBody(Body):
    model_config = ConfigDict(extra="ignore")

    n: Literal[1] | None = None


class Other(LenientBody):
    """Of a type that this server has no use for."""

    type: str


def _by_type(union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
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
    return {"anyOf": handler(schema)["oneOf"]}  # `Other` overlaps the rest


# Marks a union that includes `Other`. A value's `type` picks its member, so errors are that one's.
BY_TYPE = GetPydanticSchema(_by_type, _any_of)


@contextmanager
def renamed(names: Mapping[str, str]) -> Iterator[None]:
    """The front end's errors name a chat completion's fields; make them name the client's."""
    try:
        yield
    except InvalidRequest as error:
        if ours := next((name for name in names if _is_within(error.param, name)), None):
            error.message = error.message.replace(ours, names[ours], 1)
            error.param = names[ours]
        raise


def _is_within(param: str | None, field: str) -> bool:
    return f"{param}.".startswith((f"{field}.", f"{field}["))
