"""What the tools of both APIs share: their optional fields, and the loading of deferred tools."""

from collections.abc import Iterable
from typing import Annotated, Any

import orjson
from pydantic import AfterValidator

from ....configs.api import Many
from ....workers.common.protocol.errors import InvalidRequest
from ...frontend.conversation import Function, LenientBody, Tool
from ...frontend.options.validation import shown


def _allows_direct_calls(callers: list[str]) -> list[str]:
    if callers and "direct" not in callers:
        raise ValueError(
            "allowed_callers lacks 'direct', but this server runs no code that could call the tool."
        )
    return callers


class CallableTool(LenientBody):
    """A tool that the client runs."""

    allowed_callers: Annotated[Many[str], AfterValidator(_allows_direct_calls)] | None = None
    defer_loading: bool | None = None


class ToolList:
    """The tools that the model is shown. A deferred tool joins the end once it is loaded."""

    def __init__(self) -> None:
        self._shown: dict[str, Tool] = {}
        self._deferred: dict[str, Tool] = {}

    def shown(self) -> list[Tool]:
        return list(self._shown.values())

    def declare(self, tool: Tool, deferred: bool | None = False) -> None:
        """Add an entry of the request's `tools`."""
        name = tool.function.name
        if name in self._shown or name in self._deferred:
            raise InvalidRequest(
                f"Two tools have the same name, {shown(name)}; each needs its own.", "tools"
            )
        (self._deferred if deferred else self._shown)[name] = tool

    def define(self, tool: Tool) -> None:
        """Show a tool that the history brings, in place of any earlier one of its name."""
        self._deferred.pop(tool.function.name, None)
        self._shown[tool.function.name] = tool

    def load(self, name: str) -> None:
        """Show the tool of this name, if it is deferred."""
        if name in self._deferred:
            self.define(self._deferred[name])

    def load_all(self) -> None:
        self._shown |= self._deferred
        self._deferred = {}


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None
) -> Tool:
    function = Function.model_construct(
        name=name, description=description, parameters=parameters, strict=strict
    )
    return Tool(type="function", function=function)


def object_schema(required: Iterable[str], **properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


def extended(description: str | None, label: str, value: Any) -> str | None:
    """Add a labelled JSON value to a description, since templates have no other place for it."""
    if not value:
        return description
    addition = f"{label}: {orjson.dumps(value).decode()}"
    return f"{description}\n\n{addition}" if description else addition


def unsupported_tool(kind: str, field: str) -> InvalidRequest:
    return InvalidRequest(
        f"{field} is of the type {shown(kind)}, which this server cannot offer to a model. "
        "Declare it as a function with a JSON schema.",
        field,
    )
