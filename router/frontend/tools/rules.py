"""Building blocks for the Lark grammars of tool calls.

Methods return Lark expressions, and define any rules that those need in the `GrammarBuilder`.
"""

import json
import re
from collections.abc import Callable, Iterator

from llguidance import regex_to_lark

from ..conversation import Function
from ..grammars.builder import GrammarBuilder
from ..grammars.tree import Schema
from .branches import branches, parts_of, properties_of, required_of
from .custom import CustomFunction
from .markers import Markers
from .values import dumped

_PLACEHOLDERS = {"{id}": "/[A-Za-z0-9]{9}/", "{index}": "/[0-9]{1,4}/"}
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_HOST = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*"
_BYTE = r"(25[0-5]|(2[0-4]|1[0-9]|[1-9]?)[0-9])"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_TEXT_KEYWORDS = {"minLength", "maxLength", "pattern", "format", "not"}
_JSON_ONLY_KEYWORDS = (  # keywords that only a value written as JSON can be held to
    *("not", "if", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "prefixItems", "contains", "uniqueItems"),
)


class MarkupRules:
    """Writes rules for markup, using token ids for the markers that are added tokens.

    llguidance matches an added token only by its id, never by its text.
    """

    def __init__(self, grammar: GrammarBuilder, markers: Markers) -> None:
        self.grammar, self._markers = grammar, markers

    def either(self, choices: list[str]) -> str:
        """Defines a rule that matches any one of `choices`."""
        return self.grammar.rule(" | ".join(choices))

    def literal(self, text: str, placeholders: bool = True) -> str:
        """Returns an expression for exactly `text`, with `{id}` and `{index}` as placeholders.

        llguidance's lexer never backtracks, so adjacent fixed text must be given in one call.
        """
        parts: list[str] = []
        for index, part in enumerate(self._markers.split(text)):
            if index % 2:
                parts.append(f"<[{self._markers.ids[part]}]>")
            elif not placeholders:
                parts += [dumped(part)] if part else []
            else:
                pieces = filter(None, re.split(r"(\{id\}|\{index\})", part))
                parts += (_PLACEHOLDERS.get(piece) or dumped(piece) for piece in pieces)
        return " ".join(parts)

    def text_until(self, marker: str, text: str = "TEXT") -> str:
        """Returns an expression for the terminal `text`, up to and including the first `marker`."""
        spelled, *tokens = self._markers.split(marker)
        if not tokens:
            return self.grammar.rule(f"{text} {dumped(marker)}", "[lazy]")
        start = self.grammar.terminal(f"{text} {dumped(spelled)}") if spelled else text
        return f"{start} {self.literal(''.join(tokens), placeholders=False)}"

    def text_without(self, marker: str, text: str = "TEXT") -> str:
        """Returns the terminal `text`, narrowed so that it cannot contain `marker`."""
        spelled, *tokens = self._markers.split(marker)
        if tokens:
            return text
        return self.grammar.terminal(f"{text} & ~(TEXT {dumped(spelled)} TEXT)")


class ArgumentRules:
    """Writes the rules for one function's arguments, from the schema of its parameters."""

    def __init__(self, rules: MarkupRules, function: Function) -> None:
        self.rules = rules
        self._grammar = rules.grammar
        self._strict = bool(function.strict)
        self._owner = f" of {function.name}"  # follows "The schema" in an error
        self._remedy = ""
        if isinstance(function, CustomFunction):  # It has no `strict` that a client could turn off.
            self._remedy = "Simplify the tool's grammar."
        root: Schema = {"type": "object"} | (function.parameters or {"properties": {}})
        if _lists_all_its_arguments(root):
            root["additionalProperties"] = False
        self.root = self._grammar.enforceable(
            root,
            "tools",
            self._strict,
            self._owner,
            otherwise={"type": "object"},
            remedy=self._remedy,
        )

    def branches(self, schema: object) -> list[Schema]:
        """Returns a subschema's alternatives, each of which has one type.

        An object is left out if it requires a member that no value can match.
        """
        return [
            branch
            for branch in branches(schema, self.root)
            if branch["type"] != "object"
            or all(branches(_member_schema(branch, key), self.root) for key in required_of(branch))
        ]

    def json(self, schema: Schema) -> str:
        """Returns the rule for a value written as JSON: all the arguments, or one of them."""
        if schema is not self.root and '"$ref": "#' in json.dumps(schema):
            # The subschema becomes a document of its own, so its references need the root.
            text = json.dumps(schema | {"$defs": {"root": self.root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._grammar.json(schema, "tools", self._owner)

    def string(self, schema: Schema, closer: str, text: str = "TEXT") -> str:
        """Returns the rule for a string without JSON's escapes, and the `closer` after it."""
        self.check(schema)
        self._grammar.count(schema, "tools")
        constraints = [text]
        if "enum" in schema:
            if not restricts_text(schema):
                literals = [self.rules.literal(each + closer) for each in schema["enum"]]
                return self.rules.either(literals)
            constraints.append(f"({' | '.join(map(dumped, schema['enum']))})")
        for part in parts_of(schema):
            constraints += self._text_constraints(part)
        text = self._grammar.terminal(" & ".join(constraints))
        return self.rules.text_until(closer, self.rules.text_without(closer.strip(), text))

    def members(
        self,
        schema: Schema,
        member: Callable[[str | None, object], str],
        separator: str = "",
        sorts: bool = False,
    ) -> str:
        """Returns the rule for an object's members, in the schema's order or, with `sorts`, sorted.

        `member` gives the rule for one key and its schema. The key None stands for any key that the
        schema does not list.
        """
        self.check(schema)
        required = dict.fromkeys(required_of(schema), True)
        listed = dict(properties_of(schema))
        listed |= {name: _member_schema(schema, name) for name in required}
        self._grammar.count({"properties": dict.fromkeys(listed, True)}, "tools")
        comma = dumped(separator) if separator else ""
        rule = self._grammar.rule
        # The rules are built from the last member backwards. Both describe the remaining members:
        # `as_first` where none has been written yet, and `after_comma` where one has.
        as_first = None
        after_comma = ""
        if unlisted_schema := schema.get("additionalProperties", not listed):
            unlisted = rule(member(None, unlisted_schema))
            # The rule for unlisted keys also matches a listed key, which could then have any value.
            if listed:
                self._unenforced("additionalProperties", "additionalProperties beside properties")
            after_comma = rule(f"({comma} {unlisted})*")
            as_first = f"{unlisted} {after_comma}"
        for key in reversed(sorted(listed, key=str.lower) if sorts else listed):
            if not self.branches(listed[key]):
                continue
            this_member = rule(member(key, listed[key]))
            choices = f"{this_member} {after_comma}"
            if as_first and key not in required:
                choices += f" | {as_first}"
            as_first = rule(choices)
            optional = "" if key in required else "?"
            after_comma = rule(f"({comma} {this_member}){optional} {after_comma}")
        if as_first is None:
            return ""
        return as_first if required else f"({as_first})?"

    def check(self, schema: Schema) -> None:
        """Reports the schema's keywords that cannot be enforced outside JSON."""
        for keyword in _JSON_ONLY_KEYWORDS:
            if any(part.get(keyword) for part in parts_of(schema)):
                self._unenforced(keyword, f"the keyword {keyword}")

    def _text_constraints(self, schema: Schema) -> Iterator[str]:
        """Yields a regular expression for each keyword that restricts a string."""
        if "minLength" in schema or "maxLength" in schema:
            yield f"/(?s:.){repeats(schema.get('minLength'), schema.get('maxLength'))}/"
        if isinstance(pattern := schema.get("pattern"), str):
            yield _regex(_found_anywhere(pattern))
        if (name := str(schema.get("format"))) in _STRING_FORMATS:
            yield _regex(_STRING_FORMATS[name])
        elif "format" in schema:
            self._unenforced("format", f"the format {name[:80]}")

    def _unenforced(self, keyword: str, what: str) -> None:
        reason = f"{what} is not supported in this model's tool format"
        self._grammar.leave_out(keyword, reason, "tools", self._strict, self._owner, self._remedy)


def repeats(least: object, most: object) -> str:
    """Returns the quantifier `{least,most}`, leaving out a bound that is not an integer."""
    bounds = (each if type(each) is int else "" for each in (least or 0, most))
    return "{" + ",".join(map(str, bounds)) + "}"


def restricts_text(schema: Schema) -> bool:
    """Whether a branch demands more of a string than being one of its `enum`."""
    return any(not _TEXT_KEYWORDS.isdisjoint(part) for part in parts_of(schema))


def _member_schema(schema: Schema, key: str) -> object:
    return properties_of(schema).get(key, schema.get("additionalProperties", True))


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, use_ascii='dw')}/"


def _found_anywhere(pattern: str) -> str:
    """Returns a pattern that matches a whole string wherever `pattern` occurs in it.

    JSON Schema searches for a pattern, but a Lark terminal has to match whole.
    """
    anything = "(?s:.*)"
    before = after = anything
    if pattern.endswith("$") and not pattern.endswith(r"\$"):
        pattern, after = pattern[:-1], ""
    if pattern.startswith("^"):
        pattern, before = pattern[1:], ""
    return f"{before}({pattern}){after}"


def _lists_all_its_arguments(schema: Schema) -> bool:
    """Whether the schema is a plain object that lists every required property.

    Other properties are then forbidden, though JSON Schema would let a model invent some.
    """
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _PLAIN_OBJECT
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )
