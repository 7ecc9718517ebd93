"""Reads a request's bytes and validates them as a body, in bounded time and memory."""

import asyncio
import codecs
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import orjson
from pydantic import Field
from starlette.requests import Request as HttpRequest

from ....configs.api import ApiSettings, Limits
from ....workers.common.executors import TEXT_EXECUTOR
from ....workers.common.protocol.errors import InvalidRequest, Overloaded, TimedOut
from ...frontend.json_text import read_json
from ...frontend.options.validation import Shape, shown, validated
from ...log_context import current_log_context
from ..context import context_of
from ..errors import TooLarge
from .uploads import Upload, upload_of

_INLINE_BYTES = 2**16  # a larger body is parsed and translated off the event loop

Result = TypeVar("Result")

RequestId = Annotated[
    str,
    Field(
        pattern=r"^[!-~]{1,256}$",
        description="An id for the response, used as the X-Request-Id header is.",
    ),
]


async def read_body(http: HttpRequest, shape: type[Shape]) -> Shape:
    """Read the request's JSON, and validate it as a `shape`."""
    settings = context_of(http).settings
    data = await _read(http, settings.limits.body_bytes)
    http.state.body_bytes = len(data)
    body = await off_loop_if_large(http, _parse, data, shape, settings)
    log_context = current_log_context()
    log_context.chosen_id = log_context.chosen_id or getattr(body, "request_id", None) or ""
    return body


async def off_loop_if_large(
    http: HttpRequest, work: Callable[..., Result], *arguments: Any
) -> Result:
    """Call `work`, whose cost grows with the body that `read_body` read.

    It runs on a thread if that body is large, and on the event loop otherwise.
    """
    if http.state.body_bytes <= _INLINE_BYTES:
        return work(*arguments)
    return await TEXT_EXECUTOR.run(_tenant_of(http), work, *arguments)


async def read_optional_body(http: HttpRequest, shape: type[Shape]) -> Shape:
    """Read a small body that may be empty.

    Unknown fields are always refused: a missing field means "everything", so a misspelt one must
    not be ignored.
    """
    settings = context_of(http).settings.model_copy(update={"ignore_unknown_fields": False})
    data = await _read(http, min(_INLINE_BYTES, settings.limits.body_bytes))
    return _parse(data.strip() or b"{}", shape, settings)


async def _read(http: HttpRequest, limit: int) -> bytes:
    declared = http.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() else 0
    data = await _receive(http, limit) if size <= limit else b""
    if max(size, len(data)) > limit:
        raise TooLarge(f"The body is larger than this server's limit of {limit} bytes.")
    if size and not data and "upgrade" in http.headers:
        raise InvalidRequest(
            "Ray Serve's proxy drops the body of a request with an Upgrade header. Make the "
            "client use HTTP/1.1, or start the server with `prefixserve serve`."
        )
    return data.removeprefix(codecs.BOM_UTF8)


async def _receive(http: HttpRequest, limit: int) -> bytes:
    """Receive the body, and stop as soon as it is over `limit` bytes."""
    timeout_s = context_of(http).settings.limits.body_timeout_s
    upload = upload_of(http.scope)
    chunks = []
    size = 0
    try:
        async with asyncio.timeout(timeout_s) as deadline:
            if upload:
                upload.tenant = _tenant_of(http)
                upload.deadline = deadline
            async for chunk in http.stream():
                chunks.append(chunk)
                size += len(chunk)
                if size > limit:
                    break
                if upload:
                    upload.grow(size)
        _raise_if_refused(upload)
        return b"".join(chunks)
    except TimeoutError:
        _raise_if_refused(upload)
        raise TimedOut(
            f"The body did not arrive within this server's {timeout_s:g} seconds; {size} bytes did."
        ) from None
    finally:
        chunks.clear()  # an error's traceback may outlive the request
        if upload:
            upload.deadline = None


def _raise_if_refused(upload: Upload | None) -> None:
    if upload and upload.refused:
        raise Overloaded("The server is holding too many large bodies; try again soon.") from None


def _tenant_of(http: HttpRequest) -> str:
    tenant = getattr(http.state, "tenant", None)  # admin routes have no tenant
    return tenant.id if tenant else ""


def _parse(data: bytes, shape: type[Shape], settings: ApiSettings) -> Shape:
    # Null means "not given", and some clients write every number as a float.
    fields = {
        name: int(value) if type(value) is float and abs(value) < 2**53 and not value % 1 else value
        for name, value in _load(data, settings.limits).items()
        if value is not None
    }
    lenient = settings.ignore_unknown_fields or shape.model_config.get("extra") == "ignore"
    return validated(shape, fields, lenient)


def _load(data: bytes, limits: Limits) -> dict[str, Any]:
    """Parse a JSON object.

    The number of its values is bounded first, by counting opening brackets and commas. That is
    cheap, and also counts those inside strings.
    """
    if data.count(b"[") + data.count(b"{") + data.count(b",") > limits.json_values:
        raise TooLarge(f"The body has more than this server's {limits.json_values} JSON values.")
    try:
        value = read_json(data)
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"The body is {shown(value)}, but it should be a JSON object.")
    _check_structure(value, limits)
    return value


def _check_structure(body: dict[str, Any], limits: Limits) -> None:
    """Refuse a body that is nested too deeply, or has too many objects, arrays and keys.

    Validation holds the GIL, and costs most for objects and their keys.
    """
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
