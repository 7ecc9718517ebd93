"""Custom tools take free text. To a model, one is a function with a single string argument."""

import re
from typing import Any, Literal

from ..conversation import Function, LenientBody, PastCall, PastFunction, Tool
from ..grammars.lark_regex import regex_of
from ..json_text import read_json

_HEAD = re.compile(r'\s*\{\s*"\w*"\s*:\s*"')  # models sometimes give the argument another name
# Whole characters of a JSON string: a high surrogate counts once what follows it is known.
_WHOLE = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[0-9a-fA-F]{4}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?=[^\\]|\\[^u]|\\u.{4})))*+"
)
_ESCAPES = re.compile(r'(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+')


class InputGrammar(LenientBody):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomFunction(Function):
    """Its calls go back to the client as text."""


def custom_tool(name: str, description: str | None, grammar: InputGrammar | None) -> Tool:
    """A grammar is always shown to the model, and enforced if it is regular."""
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
    functions = (tool.function for tool in tools or ())
    return {function.name for function in functions if isinstance(function, CustomFunction)}


def past_custom_call(id: str | None, name: str, text: str) -> PastCall:
    return PastCall(id=id, function=PastFunction(name=name, arguments={"input": text}))


class InputReader:
    """From the pieces of a call's arguments to the pieces of its text, however they are cut."""

    def __init__(self) -> None:
        self._held = ""
        self._inside = self._over = False

    def feed(self, arguments: str) -> str:
        if self._over:
            return ""
        self._held += arguments
        if not self._inside:
            if not (head := _HEAD.match(self._held)):
                return ""
            self._held, self._inside = self._held[head.end() :], True
        whole = _WHOLE.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        self._over = self._held.startswith('"')
        return _ESCAPES.sub(_unescaped, whole[0])

    def rest(self) -> str:
        """Of a whole call. Arguments that began with no string are its text as they stand."""
        return "" if self._inside else self._held


def _unescaped(escapes: re.Match[str]) -> str:
    return read_json(f'"{escapes[0]}"'.encode())
