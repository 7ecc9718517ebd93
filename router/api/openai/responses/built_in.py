"""The tools that OpenAI defines and the client runs. The model sees each as a function."""

from dataclasses import dataclass, field
from typing import Any

from ....frontend.json_text import read_json
from ...agents.tools import object_schema

_STRINGS = {"type": "array", "items": {"type": "string"}}


@dataclass(frozen=True)
class BuiltIn:
    """A tool whose call is an item of the type `NAME_call`, with its arguments as an object."""

    description: str
    parameters: dict[str, Any]
    arguments_field: str
    fixed_arguments: dict[str, Any] = field(default_factory=dict)  # which the model leaves out

    def item_fields(self, arguments: str) -> dict[str, Any] | None:
        """Return the field that holds a call's arguments, or None if they are not an object."""
        try:
            value = read_json(arguments.encode())
        except ValueError:
            return None
        if not isinstance(value, dict):
            return None
        return {self.arguments_field: self.fixed_arguments | value}

    def as_written(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return an earlier call's arguments as the model wrote them, so that the cache holds."""
        return {
            name: value
            for name, value in arguments.items()
            if value is not None and value != self.fixed_arguments.get(name)
        }


BUILT_IN = {
    "shell": BuiltIn(
        "Runs shell commands one after another, and returns their output.",
        object_schema(["commands"], commands=_STRINGS, timeout_ms={"type": "integer"}),
        "action",
    ),
    "local_shell": BuiltIn(
        "Runs a program, given as its name and arguments, and returns its output.",
        object_schema(
            ["command"],
            command=_STRINGS,
            working_directory={"type": "string"},
            timeout_ms={"type": "integer"},
        ),
        "action",
        {"type": "exec", "env": {}},
    ),
    "apply_patch": BuiltIn(
        "Creates, updates or deletes one file. For a new file, every line of the diff starts with "
        "+. For an update, each hunk starts with a line @@, and its lines start with a space if "
        "they stay, - if they are removed and + if they are added. A deletion has an empty diff.",
        object_schema(
            ["type", "path", "diff"],
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path={"type": "string"},
            diff={"type": "string"},
        ),
        "operation",
    ),
    "tool_search": BuiltIn(
        "Searches for more tools, and loads those that it finds.",
        object_schema(["query"], query={"type": "string"}),
        "arguments",
    ),
}
