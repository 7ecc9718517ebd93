"""Harmony: an answer is several messages, each with a channel and perhaps a recipient."""

import re
from dataclasses import dataclass, replace

from ...conversation import ToolUse
from ..answer import Answer
from ..reader import Reader, Step
from ..rules import Rules
from ..values import as_json
from .base import Syntax

ANALYSIS = "<|channel|>analysis<|message|>"
COMMENTARY = "<|channel|>commentary"
FINAL = "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
_MESSAGE = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)(functions\.)?([\w.:/-]+)")
_CHANNEL = re.compile(r"<\|channel\|>(\w*)\s*")


@dataclass(frozen=True, kw_only=True)
class Harmony(Syntax):
    head: str = COMMENTARY + " to=functions.{name} <|constrain|>json" + _MESSAGE
    between: str = NEXT
    strays: tuple[str, ...] = (*_ENDS, "<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE)

    def read(self, reader: Reader, answer: Answer) -> Step[None]:
        while True:
            header, tag = yield from reader.text_until(_MESSAGE, *_ENDS)
            channels, recipient = list(_CHANNEL.finditer(header)), _RECIPIENT.search(header)
            if tag != _MESSAGE:  # a message with no header, or none that ended
                text = header[channels[-1].end() :] if channels else header
                if not recipient:
                    cut = tag is None and reader.cut and header.startswith("<")
                    answer.garbled(text.replace("<|start|>assistant", ""), cut)
            elif recipient:
                tag = yield from self._read_addressed(reader, answer, recipient)
            elif channels and channels[-1][1] == "analysis":
                answer.open_reasoning(reader.position)
                tag = yield from reader.until(_ENDS, answer.think)
                answer.close_reasoning(reader.position - len(tag or ""))
            else:
                while tag and tag not in _ENDS:
                    tag = yield from reader.until(self.strays, answer.say, tidy=True)
            if tag is None:
                return

    def _read_addressed(
        self, reader: Reader, answer: Answer, recipient: re.Match[str]
    ) -> Step[str | None]:
        """A message to one of the model's built-in tools is dropped: nothing here runs them."""
        pieces = [(yield from reader.skip())]
        is_json = recipient[1] and (yield from reader.peek("{"))
        read = reader.outside_quotes if is_json else reader.until
        tag = yield from read(_ENDS, pieces.append)
        text = "".join(pieces)
        if recipient[1] and not answer.call(recipient[2], as_json(text)):
            answer.garbled(text, tag is None and reader.cut)
        return tag

    def calls_rule(self, rules: Rules, use: ToolUse) -> str:
        """A call ends the model's turn."""
        return super().calls_rule(rules, replace(use, parallel=False))

    def optional_rule(self, rules: Rules, calls: str) -> str:
        preamble = f"{rules.literal(COMMENTARY + _MESSAGE)} {rules.text_until(NEXT)}"
        final = self.answer_rule(rules, rules.text_without(_ENDS[0]))
        return f"({preamble})? ({final} | {self.required_rule(rules, calls)})"

    def answer_rule(self, rules: Rules, content: str) -> str:
        return f"{rules.literal(FINAL)} {content}"
