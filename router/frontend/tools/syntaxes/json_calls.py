"""Call syntaxes whose arguments are JSON, either in an object with the name or after the name."""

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
    """Calls such as `{"name": "weather", "arguments": {...}}`, alone or in a JSON array."""

    streams: bool = False  # whether arguments are streamed, if the call's name comes first

    def read_calls(self, reader: Reader, answer: Answer, opener: str | None) -> Step[None]:
        # Without a tag that only calls have, the object may just be an answer in JSON.
        tagged = opener is not None and self.bare != "{"
        separators = string.whitespace + ",;[]"
        skipped = yield from reader.skip(separators)
        called = False
        while (yield from reader.peek("{")):
            if not (yield from self._read_object(reader, answer, tagged or called, skipped)):
                return
            skipped = yield from reader.skip(separators)
            called = True
        if called:
            answer.add_content(re.sub(r"\A(?:\s*[,;\]])+", "", skipped))
        else:
            answer.add_malformed_call(skipped, tagged and reader.truncated)

    def _read_object(
        self, reader: Reader, answer: Answer, tagged: bool, skipped: str
    ) -> Step[bool]:
        """Parses one JSON object, and returns whether it was a call.

        Unless it is `tagged`, it is a call only if it names one of the request's tools.
        """
        yield from reader.take("{")
        pieces = ["{", (yield from reader.skip())]
        before = "" if tagged else skipped
        first_key = yield from reader.peek(*_KEYS)
        if not (tagged or first_key):
            answer.add_content(before + "".join(pieces))
            return False
        delimiter = yield from reader.outside_quotes(("{", "}", "<"), pieces.append)
        reader.put_back(delimiter or "")
        head = _HEAD.fullmatch("".join(pieces))
        if self.streams and delimiter == "{" and head and (tagged or answer.has_function(head[1])):
            answer.begin_call(head[1])
            answer.unfinished = not (yield from reader.json_object(answer.add_arguments))
            yield from reader.json_object(pieces.append, depth=1)
            return True
        closed = yield from reader.json_object(pieces.append, depth=1)
        name, arguments, model_call_id = _parse_call("".join(pieces))
        if (tagged or answer.has_function(name)) and answer.add_call(
            name, arguments, model_call_id
        ):
            return True
        truncated = not closed and reader.truncated and (tagged or first_key == '"name"')
        answer.add_malformed_call(before + "".join(pieces), truncated)
        return False


def _parse_call(text: str) -> tuple[str, str | None, str]:
    """Returns a call object's name, the JSON of its arguments, and any id that the model wrote."""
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
    """Calls such as `[TOOL_CALLS]weather[ARGS]{...}`: a marker, a header and the arguments."""

    opener: str
    header: str  # a pattern for the text before the arguments, with the groups `name` and `id`

    @cached_property
    def openers(self) -> dict[str, str]:
        start = self.before + self.lead
        return {tag: start.partition(tag)[2] for tag in (*tags(self.before), self.opener)}

    @cached_property
    def closers(self) -> tuple[str, ...]:
        return tags(self.tail.lstrip("\n`")) + tags(self.after)

    def read_call(self, reader: Reader, answer: Answer) -> Step[None]:
        header, delimiter = yield from reader.text_until("{", self.opener, *self.closers)
        reader.put_back(delimiter or "")
        pieces: list[str] = []
        closed = delimiter == "{" and (yield from reader.json_object(pieces.append))
        match = re.fullmatch(self.header, header.strip()) if len(header) < 1024 else None
        parts = match.groupdict("") if match else {"name": ""}
        if not answer.add_call(parts["name"], as_json("".join(pieces)), parts.get("id", "")):
            answer.add_malformed_call(header + "".join(pieces), not closed and reader.truncated)
        elif self.tail:
            yield from reader.skip(string.whitespace + "`")
