"""The tools of a request: the client's own, and those that Anthropic defines for it to run."""

from typing import Annotated, Any, Literal

from ....configs.api import Many
from ...frontend.conversation import Name, Tool
from ..agents.bodies import BY_TYPE, Other
from ..agents.tools import (
    CallableTool,
    ToolList,
    extended,
    function_tool,
    object_schema,
    unsupported_tool,
)

# How the types of the tools that Anthropic hosts begin.
_HOSTED_SEARCH = "tool_search_tool_"
_HOSTED = (
    "web_search_",
    "web_fetch_",
    "code_execution_",
    "advisor_",
    "mcp_toolset",
    _HOSTED_SEARCH,
)

_STRING = {"type": "string"}
_BASH = (
    "Runs a command in a bash shell, which keeps its state between calls. Give `command`, or set "
    "`restart` to start a new shell.",
    object_schema([], command=_STRING, restart={"type": "boolean"}),
)
# What each command of the text editor and of the memory does.
_COMMANDS = {
    "view": "shows the file or folder at `path`, or only the lines in `view_range`",
    "create": "writes `file_text` to `path`",
    "str_replace": "replaces the one occurrence of `old_str` in `path` with `new_str`",
    "insert": "adds `insert_text` to `path` after the line `insert_line`",
    "undo_edit": "takes back the last change to `path`",
    "delete": "removes `path`",
    "rename": "moves `old_path` to `new_path`",
}


def _file_tool(purpose: str, *more_commands: str) -> tuple[str, dict[str, Any]]:
    """Return the description and the schema of a tool that views and edits files."""
    commands = ["view", "create", "str_replace", "insert", *more_commands]
    renames = "rename" in commands
    schema = object_schema(
        ["command"] if renames else ["command", "path"],
        command=_STRING | {"enum": commands},
        path=_STRING,
        view_range={"type": "array", "items": {"type": "integer"}},
        file_text=_STRING,
        old_str=_STRING,
        new_str=_STRING,
        insert_line={"type": "integer"},
        insert_text=_STRING,
        **({"old_path": _STRING, "new_path": _STRING} if renames else {}),
    )
    return " ".join([purpose, *(f"`{name}` {_COMMANDS[name]}." for name in commands)]), schema


_EDITOR = "Views and edits text files."
_DEFINED = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _file_tool(_EDITOR, "undo_edit"),
    "text_editor_20250124": _file_tool(_EDITOR, "undo_edit"),
    "text_editor_20250429": _file_tool(_EDITOR),
    "text_editor_20250728": _file_tool(_EDITOR),
    "memory_20250818": _file_tool(
        "Keeps notes between conversations, as files under /memories. View that folder before you "
        "start a task, and record your progress there.",
        "delete",
        "rename",
    ),
}


class _NamedTool(CallableTool):
    name: Name
    strict: bool | None = None
    input_examples: Many[dict[str, Any]] | None = None

    def _as_tool(self, description: str | None, schema: dict[str, Any]) -> Tool:
        description = extended(description, "Example inputs", self.input_examples)
        return function_tool(self.name, description, schema, self.strict)


class ClientTool(_NamedTool):
    type: Literal["custom", None] = None
    description: str | None = None
    input_schema: dict[str, Any]

    def as_tool(self) -> Tool:
        return self._as_tool(self.description, self.input_schema)


class DefinedTool(_NamedTool):
    """A tool whose schema Claude knows from its training, and another model must be shown."""

    type: Literal[*_DEFINED]  # type: ignore[valid-type]
    max_characters: int | None = None

    def as_tool(self) -> Tool:
        description, schema = _DEFINED[self.type]
        label = "The most characters that `view` shows"
        return self._as_tool(extended(description, label, self.max_characters), schema)


AnyTool = Annotated[ClientTool | DefinedTool | Other, BY_TYPE]


def tool_list(tools: list[AnyTool]) -> ToolList:
    """Return the request's tools, without the hosted ones.

    Tools are deferred only while the client has a tool that could find them.
    """
    listed = ToolList()
    for index, tool in enumerate(tools):
        if not isinstance(tool, Other):
            listed.declare(tool.as_tool(), tool.defer_loading)
        elif not tool.type.startswith(_HOSTED):
            raise unsupported_tool(tool.type, f"tools[{index}]")
    if not listed.shown() or any(str(tool.type).startswith(_HOSTED_SEARCH) for tool in tools):
        listed.load_all()
    return listed
