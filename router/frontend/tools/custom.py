"""The Responses API's custom tools, whose input is free text.

The model sees such a tool as a function with a single string argument, `input`.
"""

import re
from typing import Any, Literal

from ..conversation import Function, LenientBody, PastCall, PastFunction, Tool
from ..grammars.lark_regex import regex_of
from ..json_text import read_json

_HEAD = re.compile(r'\s*\{\s*"\w*"\s*:\s*"')  # models sometimes give the argument another name
# This matches the complete characters at the start of a JSON string's content. The escape of a high
# surrogate is complete only when it is known whether a low surrogate follows.
_WHOLE = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[0-9a-fA-F]{4}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?=[^\\]|\\[^u]|\\u.{4})))*+"
)
_ESCAPES = re.compile(r'(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+')


class InputGrammar(LenientBody):
    """The grammar that a client gives for a custom tool's input."""

    syntax: Literal["lark", "regex"]
    definition: str


class CustomFunction(Function):
    """A function that stands for a custom tool. Its calls reach the client as text."""


def custom_tool(name: str, description: str | None, grammar: InputGrammar | None) -> Tool:
    """Returns the function tool that stands for a custom tool.

    The grammar is always shown to the model. It is enforced only if it is a regular expression, or
    can be converted to one.
    """
    text: dict[str, Any] = {"type": "string"}
    if grammar:
        text["description"] = f"Follows this {grammar.syntax} grammar:\n{grammar.definition}"
        regex = grammar.definition if grammar.syntax == "regex" else regex_of(grammar.definition)
        if regex is not None:
            text["pattern"] = f"^({regex})$"
    function = CustomFunction.model_construct(
        name=name,
        description=description,
        parameters={"type": "object", "properties": {"input": text}, "required": ["input"]},
        strict="pattern" in text,
    )
    return Tool(type="function", function=function)


def custom_names(tools: list[Tool] | None) -> set[str]:
    """Returns the names of the tools that stand for custom tools."""
    functions = (tool.function for tool in tools or ())
    return {function.name for function in functions if isinstance(function, CustomFunction)}


def past_custom_call(id: str | None, name: str, text: str) -> PastCall:
    """Returns a custom tool's earlier call, in the form that a conversation holds."""
    return PastCall(id=id, function=PastFunction(name=name, arguments={"input": text}))


class InputReader:
    """Extracts a custom call's text from the streamed pieces of its JSON arguments."""

    def __init__(self) -> None:
        self._held = ""
        self._in_string = False
        self._string_closed = False

    def feed(self, arguments: str) -> str:
        """Returns the text that this piece completes. An unfinished escape waits for the next."""
        if self._string_closed:
            return ""
        self._held += arguments
        if not self._in_string:
            if not (head := _HEAD.match(self._held)):
                return ""
            self._held = self._held[head.end() :]
            self._in_string = True
        whole = _WHOLE.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        self._string_closed = self._held.startswith('"')
        return _ESCAPES.sub(_unescaped, whole[0])

    def rest(self) -> str:
        """Returns what is left when the call ends: arguments that held no string, unchanged."""
        return "" if self._in_string else self._held


def _unescaped(escapes: re.Match[str]) -> str:
    return read_json(f'"{escapes[0]}"'.encode())
