"""Harmony, the format of gpt-oss, in which an answer is a series of messages."""

import re
from dataclasses import dataclass, replace

from ...conversation import ToolUse
from ..answer import Answer
from ..reader import Reader, Step
from ..rules import MarkupRules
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
    """Each message has a header, which names its channel and perhaps a recipient.

    A message to `functions.NAME` is a call, one on the `analysis` channel is reasoning, and any
    other is content.
    """

    head: str = COMMENTARY + " to=functions.{name} <|constrain|>json" + _MESSAGE
    between: str = NEXT
    stray_markers: tuple[str, ...] = (*_ENDS, "<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE)

    def read(self, reader: Reader, answer: Answer) -> Step[None]:
        while True:
            header, tag = yield from reader.text_until(_MESSAGE, *_ENDS)
            channels = list(_CHANNEL.finditer(header))
            recipient = _RECIPIENT.search(header)
            if tag != _MESSAGE:  # the message has no header, or its header never ended
                text = header[channels[-1].end() :] if channels else header
                if not recipient:
                    truncated = tag is None and reader.truncated and header.startswith("<")
                    answer.add_malformed_call(text.replace("<|start|>assistant", ""), truncated)
            elif recipient:
                tag = yield from self._read_addressed(reader, answer, recipient)
            elif channels and channels[-1][1] == "analysis":
                answer.open_reasoning(reader.position)
                tag = yield from reader.until(_ENDS, answer.add_reasoning)
                answer.close_reasoning(reader.position - len(tag or ""))
            else:
                while tag and tag not in _ENDS:
                    tag = yield from reader.until(
                        self.stray_markers, answer.add_content, drop_partial=True
                    )
            if tag is None:
                return

    def _read_addressed(
        self, reader: Reader, answer: Answer, recipient: re.Match[str]
    ) -> Step[str | None]:
        """Parses a message that has a recipient, and returns the tag that ended it.

        A message to one of the model's built-in tools is dropped, since nothing here runs them.
        """
        is_function, name = bool(recipient[1]), recipient[2]
        pieces = [(yield from reader.skip())]
        is_json = is_function and (yield from reader.peek("{"))
        read = reader.outside_quotes if is_json else reader.until
        tag = yield from read(_ENDS, pieces.append)
        text = "".join(pieces)
        if is_function and not answer.add_call(name, as_json(text)):
            answer.add_malformed_call(text, tag is None and reader.truncated)
        return tag

    def calls_rule(self, rules: MarkupRules, tool_use: ToolUse) -> str:
        """Returns the rule for a single call, since a call ends the model's turn."""
        return super().calls_rule(rules, replace(tool_use, parallel=False))

    def optional_rule(self, rules: MarkupRules, calls: str) -> str:
        """Allows a commentary message, and then either a final message or a call."""
        preamble = f"{rules.literal(COMMENTARY + _MESSAGE)} {rules.text_until(NEXT)}"
        final = self.answer_rule(rules, rules.text_without(_ENDS[0]))
        return f"({preamble})? ({final} | {self.required_rule(rules, calls)})"

    def answer_rule(self, rules: MarkupRules, content: str) -> str:
        return f"{rules.literal(FINAL)} {content}"
