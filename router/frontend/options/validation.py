"""Validates what a caller gives. Each error names the field, the value and what is accepted."""

import reprlib
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from ....workers.common.protocol.errors import InvalidRequest

_MAX_ERRORS = 20_000  # with more than this, finding the clearest one costs too much
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 80
_BRIEF.maxlevel = 2


class UnknownField(InvalidRequest):
    """The request has a field that this server does not know."""


class Strict(BaseModel):
    """The base of clients' objects, which refuses unknown fields and converts no types."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


Shape = TypeVar("Shape", bound=Strict)


def shown(value: object) -> str:
    """Returns a client's value for an error message, short whatever its size."""
    return _BRIEF.repr(value)


def check_bound(field: str, value: int, bound: int | None) -> None:
    if bound is not None and value > bound:
        raise InvalidRequest(f"{field} is {value}, but this server allows at most {bound}.", field)


def check_count(field: str, count: int, limit: int, unit: str = "items") -> None:
    if count > limit:
        raise InvalidRequest(
            f"{field} has {count} {unit}, but this server allows at most {limit}.", field
        )


def check_token_ids(field: str, ids: Collection[int], vocabulary: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocabulary):
        wrong = next(token for token in ids if not 0 <= token < vocabulary)
        raise InvalidRequest(
            f"{field} holds the token id {wrong}, but the model's ids are 0 to {vocabulary - 1}.",
            field,
        )


def validated(shape: type[Shape], fields: dict[str, Any], lenient: bool = False) -> Shape:
    """Parses `fields` as `shape`, or raises `InvalidRequest`. `lenient` ignores unknown fields."""
    if not lenient:
        _check_known(fields, shape)
    try:
        return shape.model_validate(fields, extra="ignore" if lenient else None)
    except ValidationError as error:
        raise _explain(error, fields) from None


def _check_known(fields: dict[str, Any], shape: type[Strict]) -> None:
    known = shape.model_fields
    for name in fields:
        if name not in known:
            near = get_close_matches(name[:80], known, n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise UnknownField(
                f"The field {shown(name)} is unknown.{hint} Accepted: {', '.join(sorted(known))}.",
                name[:80],
            )


def _explain(failure: ValidationError, fields: dict[str, Any]) -> InvalidRequest:
    """Turns the clearest of pydantic's errors into an `InvalidRequest`.

    A union fails once for each of its members, and the member that got furthest says the most.
    """
    if failure.error_count() > _MAX_ERRORS:
        return InvalidRequest("The body has too many values of the wrong type to list them.")
    located = [(_path(error, fields), error) for error in failure.errors(include_url=False)]
    path = max((path for path, _ in located if path[:1] == located[0][0][:1]), key=len)
    errors = [error for where, error in located if where == path]
    errors = [error for error in errors if not error["type"].endswith("_type")] or errors
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path)[1:]
    kind = UnknownField if errors[0]["type"] == "extra_forbidden" else InvalidRequest
    return kind(_message(param, errors), param or None)


def _path(error: ErrorDetails, value: Any) -> list[str | int]:
    """Returns the error's location, without the names of union members that pydantic mixes in."""
    path: list[str | int] = []
    for step in error["loc"]:
        if _has_step(value, step):
            path.append(step)
            value = value[step]
    return [*path, error["loc"][-1]] if error["type"] == "missing" else path


def _has_step(value: Any, step: str | int) -> bool:
    if isinstance(step, int):
        return isinstance(value, list)
    return isinstance(value, dict) and step in value


def _message(param: str, errors: list[ErrorDetails]) -> str:
    first = errors[0]
    if first["type"] == "missing":
        return f"{param} is required."
    if first["type"] == "extra_forbidden":
        return f"The field {param} is unknown."
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    subject = f"{param} is {shown(first['input'])}"
    if first["type"] == "union_tag_invalid":
        return f"{subject}, but its type should be one of {first['ctx']['expected_tags']}."
    expectations = [error["msg"].partition(" should ")[2] for error in errors]
    if not all(expectations):
        return f"{subject}: {first['msg']}."
    return f"{subject}, but it should {' or '.join(dict.fromkeys(expectations))}."
