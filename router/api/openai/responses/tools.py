"""The tools of a request, and the flat list of functions that the model is shown."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from .....configs.api import Many
from ....frontend.conversation import (
    Allowance,
    AllowedTools,
    Function,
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


class FunctionTool(LenientBody):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class GrammarFormat(InputGrammar):
    type: Literal["grammar"]


class FreeformTool(LenientBody):
    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: Annotated[GrammarFormat | Other, BY_TYPE] | None = None


class NamespaceTool(LenientBody):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Many[Annotated[FunctionTool | FreeformTool | Other, BY_TYPE]]


AnyTool = Annotated[FunctionTool | FreeformTool | NamespaceTool | Other, BY_TYPE]


class ChosenTool(LenientBody):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ChosenTools(LenientBody):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Annotated[ChosenTool | Other, BY_TYPE]] = Field(min_length=1)


AnyChoice = (
    Literal["auto", "none", "required"]
    | Annotated[ChosenTool | ChosenTools, Field(discriminator="type")]
)


class ToolAddress(NamedTuple):
    """A tool's name and namespace, as the client knows them."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    """Flattens a request's tools into functions, and maps the model's calls back to them.

    Hosted tools, such as `web_search`, are left out.
    """

    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self._addresses: dict[str, ToolAddress] = {}
        self._flat_names: dict[str, set[str]] = {}  # by a tool's name without its namespace

    def add(self, tools: list[AnyTool]) -> None:
        for tool in tools:
            if isinstance(tool, NamespaceTool):
                members = [each for each in tool.tools if not isinstance(each, Other)]
                for index, member in enumerate(members):
                    # The namespace's description is shown once, before its first tool's.
                    self._add(member, tool.name, tool.description if index == 0 else "")
            elif not isinstance(tool, Other):
                self._add(tool)

    def address(self, name: str) -> ToolAddress:
        """Return the client's name for the function that the model called."""
        return self._addresses.get(name) or ToolAddress(name)

    def choice(self, choice: AnyChoice) -> ToolChoice:
        """Translate `tool_choice` to the front end's form."""
        if isinstance(choice, str):
            return choice
        if isinstance(choice, ChosenTool):
            return NamedTool(type="function", function=self._chosen(choice))
        listed = [
            ListedTool(type="function", function=self._chosen(each))
            for each in choice.tools
            if isinstance(each, ChosenTool)
        ]
        if not listed:
            return "none"
        allowance = Allowance(mode=choice.mode, tools=listed)
        return AllowedTools(type="allowed_tools", allowed_tools=allowance)

    def _chosen(self, tool: ChosenTool) -> FunctionName:
        """Return a chosen tool's flat name. The namespace may be left out if the name is unique."""
        name = flat_name(tool.name, tool.namespace)
        alike = self._flat_names.get(name, ())
        return FunctionName(name=next(iter(alike)) if len(alike) == 1 else name)

    def _add(
        self, tool: FunctionTool | FreeformTool, namespace: str | None = None, preface: str = ""
    ) -> None:
        name = flat_name(tool.name, namespace)
        description = f"{preface}\n\n{tool.description or ''}" if preface else tool.description
        self._addresses[name] = ToolAddress(tool.name, namespace, isinstance(tool, FreeformTool))
        self._flat_names.setdefault(tool.name, set()).add(name)
        if isinstance(tool, FreeformTool):
            grammar = tool.format if isinstance(tool.format, GrammarFormat) else None
            self.tools.append(custom_tool(name, description, grammar))
        else:
            function = Function.model_construct(
                name=name, description=description, parameters=tool.parameters, strict=tool.strict
            )
            self.tools.append(Tool(type="function", function=function))


def flat_name(name: str, namespace: str | None) -> str:
    """Return the name that the model sees for a tool, with its namespace as a prefix."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
