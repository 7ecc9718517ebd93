"""Calls with a tag for each argument, whose strings are written as they are."""

import html
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..answer import Answer
from ..reader import Reader, Step
from ..rules import Arguments, Rules
from ..values import dumped, json_object, type_of, typed, types_by_argument
from .base import KEY, Syntax, tags

_NAME = re.compile(r"\s*([\w.:/-]*)")
_EMPTY = '"/>'  # ends the head of a call that has no arguments and no tail
_ANY = [{"type": each} for each in ("string", "number", "boolean", "null", "array", "object")]


@dataclass(frozen=True, kw_only=True)
class Tagged(Syntax):
    parameter: str  # with `{key}`, `{value}` and perhaps `{kind}`
    kinds: tuple[str, str] | None = None  # of a string and of the rest; by default the type's name
    ending: str = ""  # of an answer with no calls

    @cached_property
    def _pieces(self) -> list[str]:
        """The markup before a key, between it and the value, and after that."""
        return re.split(r"\{key\}|\{value\}", self.parameter)

    @cached_property
    def _closer(self) -> str:
        return tags(self.tail)[0]

    def write_arguments(self, arguments: Any) -> str:
        return "".join(
            self._opening(key, type_of(value))
            + (value if isinstance(value, str) else dumped(value))
            + self._pieces[2]
            for key, value in arguments.items()
        )

    def read_call(self, reader: Reader, answer: Answer) -> Step[None]:
        start = self._pieces[0]
        header, tag = yield from reader.text_until(start, self._closer, _EMPTY, *self.closers)
        name = _NAME.match(header)[1]  # type: ignore[index]
        types, members = types_by_argument(answer.schema_of(name)), dict[str, str]()
        while tag == start:
            key, kind = yield from self._read_key(reader)
            own = kind or types.get(key, types[None])
            text, tag = yield from self._read_value(reader, answer.enforced, own)
            members[key] = typed(text, own)
        if tag is None or not answer.call(name, json_object(members)):
            written = f"{name} {json_object(members)}" if members else header
            answer.garbled(written, tag is None and reader.cut)

    def _read_key(self, reader: Reader) -> Step[tuple[str, set[str | None] | None]]:
        """And the value's types, if the markup tells them."""
        attribute, has_kind, middle = self._pieces[1].rpartition("{kind}")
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
        return html.unescape(key) if '"' in self._pieces[0] else key.strip(), kind

    def _read_value(
        self, reader: Reader, enforced: bool, types: set[str | None]
    ) -> Step[tuple[str, str | None]]:
        """A closing tag is only text unless another argument or the call's end follows it."""
        start, _, after = self._pieces
        closer, pieces = after.strip(), list[str]()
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
        if tag is None and not reader.cut and text.rstrip().endswith(self._closer):
            return text.rstrip().removesuffix(self._closer), self._closer
        return text, tag and unclosed[tag]

    def arguments_rule(self, arguments: Arguments) -> str:
        rules, (start, middle, after) = arguments.rules, self._pieces

        def member(key: str | None, schema: object) -> str:
            choices = []
            for branch in arguments.branches(schema):
                for each in [branch] if branch["type"] else [branch | any for any in _ANY]:
                    kind = each["type"]
                    if key is None:
                        rest = middle.replace("{kind}", self._kind(kind))
                        opening = f"{rules.literal(start)} {KEY} {rules.literal(rest)}"
                    else:
                        opening = rules.literal(self._opening(key, kind))
                    if kind == "string":
                        choices.append(f"{opening} {self._string(arguments, each)}")
                    else:
                        choices.append(f"{opening} {arguments.json(each)} {rules.literal(after)}")
                    if not branch["type"] and "{kind}" not in middle:
                        break  # any text is some value
            return " | ".join(choices)

        objects = arguments.branches(arguments.root)
        return rules.either([arguments.members(each, member) or '""' for each in objects])

    def answer_rule(self, rules: Rules, content: str) -> str:
        return f"{content} ({rules.literal(self.ending)})?" if self.ending else content

    def _string(self, arguments: Arguments, schema: dict[str, Any]) -> str:
        after = self._pieces[2]
        closer = after.rstrip()
        return f"{arguments.string(schema, closer)} {arguments.rules.literal(after[len(closer) :])}"

    def _opening(self, key: str, type: str) -> str:
        start, middle, _ = self._pieces
        if '"' in start:
            key = key.replace("&", "&amp;").replace('"', "&quot;")
        return start + key + middle.replace("{kind}", self._kind(type))

    def _kind(self, type: str) -> str:
        return self.kinds[type != "string"] if self.kinds else type.replace("integer", "number")
