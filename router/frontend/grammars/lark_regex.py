"""Converts a regular Lark grammar to a regular expression, for a JSON schema's `pattern`."""

import json
import re

_TOKEN = re.compile(
    r"""(?://|\#)[^\n]* | "(?:[^"\\\n]|\\.)*+"i? | /(?:[^/\\\n]|\\.)++/[a-z]*
    | ~\s*\d+(?:\s*\.\.\s*\d+)? | \{\d+(?:,\d*)?\} | %?\w+(?:\.\w+)? | ->[ ]*\w+ | \S | \n""",
    re.VERBOSE,
)
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
}
_OPERATORS = {"(": "(", ")": ")", "[": "(", "]": ")?", "|": "|", "?": "?", "*": "*", "+": "+"}
_MAX_REGEX_CHARACTERS = 2**13  # rules that use each other twice grow exponentially
_MAX_DEPTH = 32
# A longer grammar is not converted, because tokenizing it would hold the GIL for too long.
_LONGEST_GRAMMAR = 2**18


def regex_of(grammar: str) -> str | None:
    """Returns the grammar's regular expression, or None if it cannot be converted.

    That is so if it is too large, has a recursive rule, or uses more of Lark, such as `%ignore`.
    """
    if len(grammar) > _LONGEST_GRAMMAR:
        return None
    try:
        return _Rules(grammar).regex("start", 0)
    except (LookupError, ValueError):
        return None


class _Rules:
    """A parsed Lark grammar. Whatever is unsupported raises `ValueError` or `LookupError`."""

    def __init__(self, grammar: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._regexes: dict[str, str] = {}
        lines: list[list[str]] = [[]]
        for match in _TOKEN.finditer(grammar):
            token = match[0]
            # This string or regular expression is never closed. Going on would take quadratic time,
            # as each later delimiter would search the rest of the line again.
            if token in ('"', "/"):
                raise ValueError(token)
            if token == "|" and not lines[-1]:  # this line continues the previous rule
                lines.pop()
            if token == "\n":
                if lines[-1]:
                    lines.append([])
            elif not token.startswith(("//", "#")):
                lines[-1].append(token)
        for line in filter(None, lines):
            self._define(line)

    def regex(self, name: str, depth: int) -> str:
        """Returns the regular expression of a rule, with the rules that it uses inlined."""
        if name not in self._regexes:
            if depth > _MAX_DEPTH:
                raise ValueError(name)
            regex = ""
            for token in self._bodies[name]:
                regex += self._piece(token, depth)
                if len(regex) > _MAX_REGEX_CHARACTERS:
                    raise ValueError(name)
            self._regexes[name] = regex
        return self._regexes[name]

    def _define(self, line: list[str]) -> None:
        match line:
            case ["%import", path] if path.startswith("common."):
                name = path.removeprefix("common.")
                self._regexes[name] = _COMMON[name]
            case [name, ":", *body] | ["?" | "!", name, ":", *body]:
                self._bodies[name.partition(".")[0]] = body
            case _:
                raise ValueError(line)

    def _piece(self, token: str, depth: int) -> str:
        """Returns the regular expression for one token of a rule's body."""
        if token.startswith("->"):  # an alias only names a node of the parse tree
            return ""
        if token in _OPERATORS:
            return _OPERATORS[token]
        if token[0] in "~{":
            return "{" + re.sub(r"[\s~{}]", "", token).replace("..", ",") + "}"
        if token[0] == '"':
            text = json.loads(token.removesuffix("i"))
            escaped = re.sub(r"[\\.^$|?*+()\[\]{}]", r"\\\g<0>", text).replace("\n", r"\n")
            return f"(?i:{escaped})" if token.endswith("i") else f"({escaped})"
        if token[0] == "/" and len(token) > 1:
            regex, _, flags = token[1:].rpartition("/")
            return f"(?{flags}:{regex})" if flags else f"({regex})"
        return f"({self.regex(token, depth + 1)})"
