"""Calls whose arguments are JSON: in an object with the name, or after it."""

import json
import re
import string
from dataclasses import dataclass
from functools import cached_property

from ..answer import Answer
from ..reader import Reader, Step
from ..values import as_json, dumped
from .base import Listed, Syntax, tags

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')
_KEYS = ('"name"', '"type"', '"arguments"', '"parameters"')
_OWN_ID = re.compile("[A-Za-z0-9]{9}")


@dataclass(frozen=True, kw_only=True)
class JsonObjects(Listed):
    """Each call is an object with a name and arguments. Some models put them in a list."""

    streams: bool = False  # a call that begins with its name is passed on as it comes

    def read_calls(self, reader: Reader, answer: Answer, opener: str | None) -> Step[None]:
        tagged = opener is not None and self.bare != "{"  # or else it may be an answer in JSON
        separators = string.whitespace + ",;[]"
        skipped, called = (yield from reader.skip(separators)), False
        while (yield from reader.peek("{")):
            if not (yield from self._read_object(reader, answer, tagged or called, skipped)):
                return
            skipped, called = (yield from reader.skip(separators)), True
        if called:
            answer.say(re.sub(r"\A(?:\s*[,;\]])+", "", skipped))
        else:
            answer.garbled(skipped, tagged and reader.cut)

    def _read_object(
        self, reader: Reader, answer: Answer, tagged: bool, skipped: str
    ) -> Step[bool]:
        """Without tags, only a tool's name tells a call from an answer."""
        yield from reader.take("{")
        pieces = ["{", (yield from reader.skip())]
        before = "" if tagged else skipped
        first_key = yield from reader.peek(*_KEYS)
        if not (tagged or first_key):
            answer.say(before + "".join(pieces))
            return False
        found = yield from reader.outside_quotes(("{", "}", "<"), pieces.append)
        reader.put_back(found or "")
        head = _HEAD.fullmatch("".join(pieces))
        if self.streams and found == "{" and head and (tagged or answer.remote_matches(head[1])):
            answer.begin_call(head[1])
            answer.unfinished = not (yield from reader.json_object(answer.add_arguments))
            yield from reader.json_object(pieces.append, depth=1)
            return True
        closed = yield from reader.json_object(pieces.append, depth=1)
        name, arguments, own_id = _parts("".join(pieces))
        if (tagged or answer.remote_matches(name)) and answer.call(name, arguments, own_id):
            return True
        cut = not closed and reader.cut and (tagged or first_key == '"name"')
        answer.garbled(before + "".join(pieces), cut)
        return False


def _parts(text: str) -> tuple[str, str | None, str]:
    call = json.loads(as_json(text) or "{}")
    name, id = call.get("name"), call.get("id")
    arguments = call.get("arguments") or call.get("parameters") or {}
    written = arguments if isinstance(arguments, str) else dumped(arguments)
    return (
        name if isinstance(name, str) else "",
        as_json(written.encode(errors="backslashreplace").decode()),
        id if isinstance(id, str) and _OWN_ID.fullmatch(id) else "",
    )


@dataclass(frozen=True, kw_only=True)
class NamedJson(Syntax):
    """A marker, the name among more markup, and then the arguments."""

    opener: str
    header: str  # a pattern for all between the opener and the arguments

    @cached_property
    def openers(self) -> dict[str, str]:
        start = self.before + self.lead
        return {tag: start.partition(tag)[2] for tag in (*tags(self.before), self.opener)}

    @cached_property
    def closers(self) -> tuple[str, ...]:
        return tags(self.tail.lstrip("\n`")) + tags(self.after)

    def read_call(self, reader: Reader, answer: Answer) -> Step[None]:
        header, found = yield from reader.text_until("{", self.opener, *self.closers)
        reader.put_back(found or "")
        pieces: list[str] = []
        closed = found == "{" and (yield from reader.json_object(pieces.append))
        named = re.fullmatch(self.header, header.strip()) if len(header) < 1024 else None
        parts = named.groupdict("") if named else {"name": ""}
        if not answer.call(parts["name"], as_json("".join(pieces)), parts.get("id", "")):
            answer.garbled(header + "".join(pieces), not closed and reader.cut)
        elif self.tail:
            yield from reader.skip(string.whitespace + "`")
