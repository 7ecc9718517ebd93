"""Reading calls that are JSON objects out of an answer as it arrives."""

import json
import re
import secrets
import string
from typing import Any

import orjson

from ....workers.protocol.outputs import FinishReason
from ..conversation import ToolUse
from ..events import CallArguments, CallStart, Event, Text
from .markup import ObjectScanner, split_at_tag
from .tools import RESULT_CLOSER, RESULT_OPENER, ToolFormat

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_OTHER_KEY = re.compile(r'\{\s*"(?!(?:name|type|arguments|parameters)")[^"]*"')


class CallParser:
    """However the text is cut into pieces, the content and the calls add up to the same.

    A call that begins with its name is passed on as it comes; any other, once it has ended.
    """

    def __init__(self, form: ToolFormat, use: ToolUse) -> None:
        self._form, self._use = form, use
        self._held = ""
        self._expects_call = not form.opener
        self._call: ObjectScanner | None = None
        self._arguments: ObjectScanner | None = None
        self._count = 0
        self._events: list[Event] = []

    @property
    def called(self) -> bool:
        """Whether there are calls, the last with all its arguments."""
        return self._count > 0 and (self._arguments is None or self._arguments.depth == 0)

    def feed(self, text: str, finish: FinishReason | None) -> list[Event]:
        """What is now certain."""
        self._events = []
        while text:
            if self._call is not None:
                text = self._read_call(self._call, text)
            elif self._expects_call:
                text = self._await_call(text)
            else:
                text = self._read_text(text)
        if finish:
            self._finish(cut=finish == "length")
        return self._events

    def _read_text(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if not self._form.opener:
            self._say(text)
            return ""
        # A small model copies the tags round a result into its answer.
        tags = self._form.opener, self._form.closer, RESULT_OPENER, RESULT_CLOSER
        content, tag, rest = split_at_tag(text, *tags)
        self._say(content)
        self._expects_call = tag == self._form.opener
        if tag is None:
            self._held, rest = rest, ""
        return rest

    def _await_call(self, text: str) -> str:
        """Between tags, some models write a list of calls."""
        separators = ",[]" if self._form.opener else ",;" if self._count else ""
        rest = text.lstrip(string.whitespace + separators)
        self._held += text[: len(text) - len(rest)]
        if rest.startswith("{"):
            self._call, self._arguments, self._held = ObjectScanner(), None, ""
        elif rest:
            self._expects_call = False
            if self._form.opener and rest.startswith("<"):
                self._held = ""
        return rest

    def _read_call(self, call: ObjectScanner, text: str) -> str:
        inside, rest = call.take(text)
        if self._arguments is None:
            self._held += inside
            head = _HEAD.match(self._held)
            if head and self._accepts(head[1]):
                self._begin(head[1])
                self._arguments, inside, self._held = ObjectScanner(), self._held[head.end() :], ""
            elif call.ended or (not self._form.opener and _OTHER_KEY.match(self._held)):
                self._read_whole()
                return rest
        if self._arguments is not None:
            self._add(self._arguments.take(inside)[0])
        if call.ended:
            self._call = None
        return rest

    def _read_whole(self) -> None:
        text, self._held, self._call = self._held, "", None
        name, arguments = _name_and_arguments(text)
        if isinstance(name, str) and self._accepts(name):
            self._begin(name)
            self._add(arguments)
        else:
            self._say(text)
            self._expects_call = False

    def _finish(self, cut: bool) -> None:
        """Deliver what was held, unless it is the start of a call or the space after one."""
        held = self._held
        if self._form.opener:
            markup = (cut or self._call is None) if self._expects_call else cut and "<" in held
        else:
            markup = cut and re.match(r'\{\s*"name"', held) is not None
        trails_call = self._count > 0 and not held.strip(string.whitespace + ",;")
        if not (markup or trails_call or self._use.required):
            self._say(held)

    def _accepts(self, name: str) -> bool:
        """Without tags, only a tool's name tells a call from an answer in JSON."""
        return bool(self._form.opener) or any(name == f.name for f in self._use.functions)

    def _say(self, text: str) -> None:
        if text:
            self._events.append(Text(text))

    def _begin(self, name: str) -> None:
        if self._use.parallel or self._count == 0:
            self._events.append(CallStart(self._count, f"call_{secrets.token_hex(12)}", name))
        self._count += 1

    def _add(self, arguments: str) -> None:
        if arguments and (self._use.parallel or self._count == 1):
            self._events.append(CallArguments(self._count - 1, arguments))


def _name_and_arguments(text: str) -> tuple[Any, str]:
    try:
        call = orjson.loads(text)
        arguments = call.get("arguments") or call.get("parameters") or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
    except (orjson.JSONDecodeError, RecursionError):
        return None, ""
    return call.get("name"), arguments
