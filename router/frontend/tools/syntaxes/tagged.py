"""XML-like call syntaxes, with a tag for each argument and strings written without escapes."""

import html
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..answer import Answer
from ..branches import type_of
from ..reader import Reader, Step
from ..rules import ArgumentRules, MarkupRules
from ..values import dumped, json_object, typed, types_by_argument
from .base import KEY, Syntax, tags

_NAME = re.compile(r"\s*([\w.:/-]*)")
_EMPTY = '"/>'  # ends the head of a call that has no arguments and no tail
_ALL_TYPES = [{"type": each} for each in ("string", "number", "boolean", "null", "array", "object")]


@dataclass(frozen=True, kw_only=True)
class Tagged(Syntax):
    """Calls such as `<invoke name="weather"><parameter name="city">Oslo</parameter></invoke>`."""

    parameter: str  # one argument's markup, with `{key}`, `{value}` and perhaps `{kind}`
    # What `{kind}` is for a string and for other types. By default it is the type's name.
    kinds: tuple[str, str] | None = None
    ending: str = ""  # the markup that ends an answer with no calls

    @cached_property
    def _parameter_markup(self) -> list[str]:
        """The markup before a key, between the key and its value, and after the value."""
        return re.split(r"\{key\}|\{value\}", self.parameter)

    @cached_property
    def _closer(self) -> str:
        return tags(self.tail)[0]

    def write_arguments(self, arguments: Any) -> str:
        return "".join(
            self._opening(key, type_of(value))
            + (value if isinstance(value, str) else dumped(value))
            + self._parameter_markup[2]
            for key, value in arguments.items()
        )

    def read_call(self, reader: Reader, answer: Answer) -> Step[None]:
        start = self._parameter_markup[0]
        header, tag = yield from reader.text_until(start, self._closer, _EMPTY, *self.closers)
        name = _NAME.match(header)[1]  # type: ignore[index]
        types = types_by_argument(answer.schema_of(name))
        members: dict[str, str] = {}
        while tag == start:
            key, declared_types = yield from self._read_key(reader)
            value_types = declared_types or types.get(key, types[None])
            text, tag = yield from self._read_value(reader, answer.enforced, value_types)
            members[key] = typed(text, value_types)
        if tag is None or not answer.add_call(name, json_object(members)):
            written = f"{name} {json_object(members)}" if members else header
            answer.add_malformed_call(written, tag is None and reader.truncated)

    def _read_key(self, reader: Reader) -> Step[tuple[str, set[str | None] | None]]:
        """Parses an argument's key. Returns it with the value's types, if the markup gives them."""
        attribute, has_kind, middle = self._parameter_markup[1].rpartition("{kind}")
        first, *others = tags(middle)
        key, _ = yield from reader.text_until(first)
        for tag in others:
            yield from reader.text_until(tag)
        if middle.endswith("\n"):
            yield from reader.take("\n")
        kind: set[str | None] | None = None
        if has_kind and attribute in key:
            key, _, named = key.rpartition(attribute)
            kind = {"string" if named == self._kind("string") else "object"}
        is_attribute = '"' in self._parameter_markup[0]
        key = html.unescape(key) if is_attribute else key.strip()
        return key, kind

    def _read_value(
        self, reader: Reader, enforced: bool, types: set[str | None]
    ) -> Step[tuple[str, str | None]]:
        """Parses an argument's value, and returns its text and the tag that comes next.

        A closing tag is only text unless another argument or the call's end follows it.
        """
        start, _, after = self._parameter_markup
        closer = after.strip()
        pieces: list[str] = []
        on_lines = after.startswith("\n")
        # Where tags have lines of their own, the next one shows that a closing tag went missing.
        unclosed = {f"\n{start}": start, f"\n{self.tail}": self._closer}
        markers = (closer, *unclosed) if on_lines and not enforced else (closer,)
        is_json = enforced and not types & {"string", None}
        read = reader.outside_quotes if is_json else reader.until
        while (tag := (yield from read(markers, pieces.append))) == closer:
            space = yield from reader.skip()
            if tag := (yield from reader.take(start, self._closer, *self.closers)):
                text = "".join(pieces)
                return text.removesuffix("\n") if on_lines else text, tag
            pieces += [closer, space]
        text = "".join(pieces)
        if tag is None and not reader.truncated and text.rstrip().endswith(self._closer):
            return text.rstrip().removesuffix(self._closer), self._closer
        return text, tag and unclosed[tag]

    def arguments_rule(self, arguments: ArgumentRules) -> str:
        rules = arguments.rules
        start, middle, after = self._parameter_markup

        def member(key: str | None, schema: object) -> str:
            """Returns the rule for one argument, with an alternative for each of its types."""
            choices = []
            for branch in arguments.branches(schema):
                if branch["type"]:
                    variants = [branch]
                else:
                    variants = [branch | typed_schema for typed_schema in _ALL_TYPES]
                for variant in variants:
                    kind = variant["type"]
                    if key is None:
                        rest = middle.replace("{kind}", self._kind(kind))
                        opening = f"{rules.literal(start)} {KEY} {rules.literal(rest)}"
                    else:
                        opening = rules.literal(self._opening(key, kind))
                    if kind == "string":
                        choices.append(f"{opening} {self._string(arguments, variant)}")
                    else:
                        choices.append(
                            f"{opening} {arguments.json(variant)} {rules.literal(after)}"
                        )
                    if not branch["type"] and "{kind}" not in middle:
                        break  # the rule for a string already accepts a value of any type
            return " | ".join(choices)

        objects = arguments.branches(arguments.root)
        return rules.either([arguments.members(each, member) or '""' for each in objects])

    def answer_rule(self, rules: MarkupRules, content: str) -> str:
        return f"{content} ({rules.literal(self.ending)})?" if self.ending else content

    def _string(self, arguments: ArgumentRules, schema: dict[str, Any]) -> str:
        after = self._parameter_markup[2]
        closer = after.rstrip()
        return f"{arguments.string(schema, closer)} {arguments.rules.literal(after[len(closer) :])}"

    def _opening(self, key: str, type: str) -> str:
        """Returns the markup up to an argument's value."""
        start, middle, _ = self._parameter_markup
        if '"' in start:
            key = key.replace("&", "&amp;").replace('"', "&quot;")
        return start + key + middle.replace("{kind}", self._kind(type))

    def _kind(self, type: str) -> str:
        if self.kinds is None:
            return type.replace("integer", "number")
        string_kind, other_kind = self.kinds
        return string_kind if type == "string" else other_kind
