"""From a request's bytes to a validated body, in bounded time and memory."""

import asyncio
import codecs
from difflib import get_close_matches
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request as HttpRequest

from ...configs.api import ApiSettings, Limits
from ...workers.protocol.errors import InvalidRequest
from .checks import shown
from .context import context_of
from .errors import TooLarge

_INLINE_BYTES = 2**16  # a larger body is parsed off the event loop
_MOST_ERRORS = 20_000  # that are worth reading to find the clearest


class Body(BaseModel):
    """A request's JSON, or an object inside it."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


Shape = TypeVar("Shape", bound=Body)


async def read_body(http: HttpRequest, shape: type[Shape]) -> Shape:
    settings = context_of(http).settings
    data = await _read(http, settings.limits.body_bytes)
    if len(data) <= _INLINE_BYTES:
        return _parse(data, shape, settings)
    return await asyncio.to_thread(_parse, data, shape, settings)


async def _read(http: HttpRequest, limit: int) -> bytes:
    declared = http.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() else 0
    data = bytearray()
    if size <= limit:
        async for chunk in http.stream():
            data += chunk
            if len(data) > limit:
                break
    if max(size, len(data)) > limit:
        raise TooLarge(f"The body is larger than this server's limit of {limit} bytes.")
    return bytes(data).removeprefix(codecs.BOM_UTF8)


def _parse(data: bytes, shape: type[Shape], settings: ApiSettings) -> Shape:
    # Null means "not given", and some clients write every number as a float.
    fields = {
        name: int(value) if type(value) is float and abs(value) < 2**53 and not value % 1 else value
        for name, value in _load(data, settings.limits).items()
        if value is not None
    }
    return validated(shape, fields, lenient=settings.ignore_unknown_fields)


def validated(shape: type[Shape], fields: dict[str, Any], lenient: bool = False) -> Shape:
    if not lenient:
        _check_known(fields, shape)
    try:
        return shape.model_validate(fields, extra="ignore" if lenient else None)
    except ValidationError as error:
        raise _explain(error, fields) from None


def _load(data: bytes, limits: Limits) -> dict[str, Any]:
    if data.count(b"[") + data.count(b"{") + data.count(b",") > limits.json_values:
        raise TooLarge(f"The body has more than this server's {limits.json_values} JSON values.")
    try:
        value = orjson.loads(data)  # refuses NaN, infinities, lone surrogates and invalid UTF-8
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"The body is {shown(value)}, but it should be a JSON object.")
    _check_structure(value, limits)
    return value


def _check_structure(body: dict[str, Any], limits: Limits) -> None:
    """Validation holds the interpreter's lock, and costs most for objects and their keys."""
    level: list[Any] = [body]
    nodes = 0
    for _ in range(limits.json_depth):
        nodes += len(level) + sum(len(parent) for parent in level if isinstance(parent, dict))
        if nodes > limits.json_nodes:
            raise TooLarge(
                f"The body has over this server's {limits.json_nodes} objects, arrays and keys."
            )
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise InvalidRequest(
        f"The body is nested deeper than this server's {limits.json_depth} levels."
    )


def _check_known(fields: dict[str, Any], shape: type[Body]) -> None:
    known = shape.model_fields
    for name in fields:
        if name not in known:
            near = get_close_matches(name[:80], known, n=1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise InvalidRequest(
                f"The field {shown(name)} is unknown.{hint} Accepted: {', '.join(sorted(known))}.",
                name[:80],
            )


def _explain(failure: ValidationError, fields: dict[str, Any]) -> InvalidRequest:
    """A union fails once for each of its members. The member that got furthest says the most."""
    if failure.error_count() > _MOST_ERRORS:
        return InvalidRequest("The body has too many values of the wrong type to list them.")
    located = [(_path(error, fields), error) for error in failure.errors(include_url=False)]
    path = max((path for path, _ in located if path[:1] == located[0][0][:1]), key=len)
    errors = [error for where, error in located if where == path]
    errors = [error for error in errors if not error["type"].endswith("_type")] or errors
    param = "".join(f"[{at}]" if isinstance(at, int) else f".{at[:80]}" for at in path)[1:]
    return InvalidRequest(_message(param, errors), param or None)


def _path(error: ErrorDetails, value: Any) -> list[str | int]:
    """The error's location, without the names of union members that pydantic mixes in."""
    path: list[str | int] = []
    for step in error["loc"]:
        if isinstance(value, list) if isinstance(step, int) else _has_key(value, step):
            path.append(step)
            value = value[step]
    return [*path, error["loc"][-1]] if error["type"] == "missing" else path


def _has_key(value: Any, key: str) -> bool:
    return isinstance(value, dict) and key in value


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
    wishes = [error["msg"].partition(" should ")[2] for error in errors]
    if not all(wishes):
        return f"{subject}: {first['msg']}."
    return f"{subject}, but it should {' or '.join(dict.fromkeys(wishes))}."
