"""The tools of a request, and the flat list of functions that the model is shown."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from .....configs.api import Many
from .....workers.common.protocol.errors import InvalidRequest
from ....frontend.conversation import (
    Allowance,
    AllowedTools,
    FunctionName,
    LenientBody,
    ListedTool,
    Name,
    NamedTool,
    Tool,
    ToolChoice,
)
from ....frontend.tools.custom import InputGrammar, custom_tool
from ...agents.bodies import BY_TYPE, Other
from ...agents.tools import CallableTool, ToolList, extended, function_tool, unsupported_tool
from .built_in import BUILT_IN

# How the types of the tools that OpenAI hosts begin.
_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "programmatic_tool_calling",
)
_ASYNC = "This tool runs in the background, so its result may come in a later turn."


class FunctionTool(CallableTool):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    output_schema: dict[str, Any] | None = None
    is_async: bool | None = Field(None, alias="async")


class GrammarFormat(InputGrammar):
    type: Literal["grammar"]


class FreeformTool(CallableTool):
    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: Annotated[GrammarFormat | Other, BY_TYPE] | None = None
    is_async: bool | None = Field(None, alias="async")


class NamespaceTool(LenientBody):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Many[Annotated[FunctionTool | FreeformTool | Other, BY_TYPE]]


class Skill(LenientBody):
    name: str
    description: str
    path: str


class LocalEnvironment(LenientBody):
    type: Literal["local"]
    skills: Many[Skill] | None = None


class BuiltInTool(CallableTool):
    type: Literal["shell", "local_shell", "apply_patch", "tool_search"]
    environment: Annotated[LocalEnvironment | Other, BY_TYPE] | None = None  # of `shell`
    # The rest are for `tool_search`.
    execution: Literal["client", "server"] | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def as_tool(self) -> Tool:
        built_in = BUILT_IN[self.type]
        description: str | None = self.description or built_in.description
        if isinstance(self.environment, LocalEnvironment):
            skills = [skill.model_dump() for skill in self.environment.skills or ()]
            label = "Skills, each with its instructions in SKILL.md under its path"
            description = extended(description, label, skills)
        # The client's types allow a call only these arguments, so a grammar enforces them.
        strict = self.parameters is None
        return function_tool(self.type, description, self.parameters or built_in.parameters, strict)


AnyTool = Annotated[FunctionTool | FreeformTool | NamespaceTool | BuiltInTool | Other, BY_TYPE]


def is_hosted(tool: AnyTool) -> bool:
    """Return whether a provider would run the tool, and not the client."""
    if not isinstance(tool, BuiltInTool):
        return isinstance(tool, Other) and tool.type.startswith(_HOSTED)
    if tool.type == "tool_search":
        return tool.execution != "client"
    return isinstance(tool.environment, Other)


class ChosenTool(LenientBody):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ChosenBuiltIn(LenientBody):
    type: Literal["shell", "local_shell", "apply_patch", "tool_search"]


class ChosenTools(LenientBody):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Annotated[ChosenTool | ChosenBuiltIn | Other, BY_TYPE]] = Field(min_length=1)


AnyChoice = (
    Literal["auto", "none", "required"]
    | Annotated[ChosenTool | ChosenBuiltIn | ChosenTools, Field(discriminator="type")]
)


class ToolAddress(NamedTuple):
    """A tool's name and namespace, as the client knows them."""

    name: str
    namespace: str | None = None
    kind: Literal["function", "custom", "built-in"] = "function"
    is_async: bool = False


class Toolbox:
    """Flattens a request's tools into functions, and maps the model's calls back to them.

    Hosted tools, such as `web_search`, are left out.
    """

    def __init__(self) -> None:
        self._list = ToolList()
        self._addresses: dict[str, ToolAddress] = {}
        self._flat_names: dict[str, set[str]] = {}  # by a tool's name without its namespace

    def shown(self) -> list[Tool]:
        return self._list.shown()

    def add(self, tools: list[AnyTool], field: str, in_history: bool = False) -> list[str]:
        """Add the request's tools, or some that its history loads. Return their flat names.

        Tools are deferred only if the client has a search that could load them.
        """
        added = [
            each
            for index, tool in enumerate(tools)
            for each in self._flat(tool, f"{field}[{index}]")
        ]
        can_search = self.address("tool_search").kind == "built-in"
        for tool, deferred in added:
            if in_history:
                self._list.define(tool)
            else:
                self._list.declare(tool, deferred and can_search)
        return [tool.function.name for tool, _ in added]

    def load(self, name: str) -> None:
        """Show the tool of this flat name, if it is deferred."""
        self._list.load(name)

    def address(self, name: str) -> ToolAddress:
        """Return the client's name for the function that the model called."""
        return self._addresses.get(name) or ToolAddress(name)

    def choice(self, choice: AnyChoice) -> ToolChoice:
        """Translate `tool_choice` to the front end's form."""
        if isinstance(choice, str):
            return choice
        if not isinstance(choice, ChosenTools):
            return NamedTool(type="function", function=self._chosen(choice))
        listed = []
        for index, each in enumerate(choice.tools):
            if not isinstance(each, Other):
                listed.append(ListedTool(type="function", function=self._chosen(each)))
            elif not is_hosted(each):
                raise unsupported_tool(each.type, f"tool_choice.tools[{index}]")
        if listed:
            allowance = Allowance(mode=choice.mode, tools=listed)
            return AllowedTools(type="allowed_tools", allowed_tools=allowance)
        if choice.mode == "required":
            raise InvalidRequest(
                "tool_choice requires a hosted tool, but this server hosts none.", "tool_choice"
            )
        return "none"

    def _chosen(self, tool: ChosenTool | ChosenBuiltIn) -> FunctionName:
        """Load a chosen tool, and return its flat name. A unique name needs no namespace."""
        name: str = tool.type
        if isinstance(tool, ChosenTool):
            name = flat_name(tool.name, tool.namespace)
            alike = self._flat_names.get(name, ())
            name = next(iter(alike)) if len(alike) == 1 else name
        self.load(name)
        return FunctionName(name=name)

    def _flat(
        self, tool: AnyTool, field: str, namespace: str | None = None, preface: str = ""
    ) -> Iterator[tuple[Tool, bool | None]]:
        """Yield the functions that stand for a tool, each with whether it is deferred."""
        if is_hosted(tool):
            return
        if isinstance(tool, Other):
            raise unsupported_tool(tool.type, field)
        if isinstance(tool, NamespaceTool):
            for index, member in enumerate(tool.tools):
                # The namespace's description is shown once, before its first tool's.
                preface = "" if index else tool.description
                yield from self._flat(member, f"{field}.tools[{index}]", tool.name, preface)
        elif isinstance(tool, BuiltInTool):
            self._addresses[tool.type] = ToolAddress(tool.type, kind="built-in")
            yield tool.as_tool(), False
        else:
            yield self._function(tool, namespace, preface), tool.defer_loading

    def _function(
        self, tool: FunctionTool | FreeformTool, namespace: str | None, preface: str
    ) -> Tool:
        name = flat_name(tool.name, namespace)
        description = f"{preface}\n\n{tool.description or ''}" if preface else tool.description
        if tool.is_async:
            description = f"{description or ''}\n\n{_ASYNC}".lstrip()
        self._addresses[name] = ToolAddress(tool.name, namespace, tool.type, bool(tool.is_async))
        self._flat_names.setdefault(tool.name, set()).add(name)
        if isinstance(tool, FreeformTool):
            grammar = tool.format if isinstance(tool.format, GrammarFormat) else None
            return custom_tool(name, description, grammar)
        description = extended(description, "The schema of its result", tool.output_schema)
        return function_tool(name, description, tool.parameters, tool.strict)


def flat_name(name: str, namespace: str | None) -> str:
    """Return the name that the model sees for a tool, with its namespace as a prefix."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
