"""What all call syntaxes share: the markup around each call, and around a turn's calls."""

import re
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

from ...conversation import ToolUse
from ..answer import Answer
from ..reader import Reader, Step
from ..rules import ArgumentRules, MarkupRules
from ..values import dumped

Call = dict[str, Any]  # as templates get it: an id, and a function with a name and arguments
# The Lark pattern for the name of an argument that the function's schema does not list.
KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"


def tags(markup: str) -> tuple[str, ...]:
    """Splits markup into its single tags.

    Models are careless with the white space between tags, so a parser looks for each separately.
    """
    return tuple(filter(None, re.split(r"\s*\n\s*|(?<=>)(?=<)", markup)))


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """A way of writing tool calls, with three groups of methods.

    `write*` renders past calls into a prompt, `read*` parses an answer, and `*_rule` builds the
    grammar. A turn's calls are `before`, then each call's `head`, arguments and `tail` with
    `between` separating the calls, and then `after`. These fields are given as the model's template
    writes them, with the placeholders `{name}`, `{id}` and `{index}`.
    """

    before: str = ""
    head: str
    tail: str = ""
    between: str = ""
    after: str = ""
    # Some models write calls with no opening marker. An answer that starts with this text, such as
    # "[", may then be a call.
    bare: str = ""
    stray_markers: tuple[str, ...] = ()  # other markup, which is dropped from the content

    @cached_property
    def markup(self) -> list[str]:
        """All the strings in this syntax's fields, in which the model's marker tokens are found."""
        texts: list[str] = []
        for field in astuple(self):
            values = field if isinstance(field, tuple) else (field,)
            texts += [value for value in values if isinstance(value, str)]
        return texts

    @cached_property
    def lead(self) -> str:
        """The markup that comes before each call's name."""
        return self.head.partition("{name}")[0]

    @cached_property
    def openers(self) -> dict[str, str]:
        """Maps each marker that begins calls to the markup between it and the first name."""
        start = self.before + self.lead
        return {tag: start.partition(tag)[2] for tag in tags(start)}

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """The closing tags that remain to be skipped after `read_call` has returned."""
        return tags(self.tail)[1:] + tags(self.after)

    def write(self, calls: list[Call]) -> str:
        """Returns a turn's calls as the model would write them."""
        written = (self._write_call(call, index) for index, call in enumerate(calls))
        return self.before + self.between.join(written) + self.after

    @property
    def takes_any_arguments(self) -> bool:
        """Whether arguments are written as JSON, so that they need not be an object."""
        return self.write_arguments({"a": "b"}) == dumped({"a": "b"})

    def write_arguments(self, arguments: Any) -> str:
        """Returns a call's arguments as the model would write them. The default is JSON."""
        return dumped(arguments)

    def read(self, reader: Reader, answer: Answer) -> Step[None]:
        """Parses the rest of an answer: its content, and the calls in it."""
        if self.bare:
            answer.add_content((yield from reader.skip()))
            if (yield from reader.peek(self.bare)):
                yield from self.read_calls(reader, answer, None)
        markers = (*self.openers, *self.closers, *answer.stray_markers)
        while tag := (yield from reader.until(markers, answer.add_content, drop_partial=True)):
            answer.note_markup()
            if tag in self.openers:
                yield from self.read_calls(reader, answer, tag)

    def read_calls(self, reader: Reader, answer: Answer, opener: str | None) -> Step[None]:
        """Parses from `opener` to the end of a call. The opener is None for `bare` calls.

        Text between the opening tags becomes content only if no call follows.
        """
        last = list(self.openers)[-1]
        skipped: list[str] = []
        while opener in self.openers and opener != last:
            opener = yield from reader.until((*self.openers, *self.closers), skipped.append)
        if opener == last:
            yield from self.read_call(reader, answer)
        else:
            answer.add_malformed_call("".join(skipped).strip(), opener is None and reader.truncated)

    def read_call(self, reader: Reader, answer: Answer) -> Step[None]:
        """Parses one call, starting just after the last of its opening tags."""
        raise NotImplementedError

    def calls_rule(self, rules: MarkupRules, tool_use: ToolUse) -> str:
        """Returns the rule for a turn's calls, from the first call's name on."""
        rest = self.head.partition("{name}")[2]
        named = [
            f"{rules.literal(each.name + rest)} {self.arguments_rule(ArgumentRules(rules, each))}"
            for each in tool_use.functions
        ]
        call = rules.grammar.rule(f"{rules.either(named)} {rules.literal(self.tail)}")
        more = f"({rules.literal(self.between + self.lead)} {call})*" if tool_use.parallel else ""
        return rules.grammar.rule(f"{call} {more} {rules.literal(self.after)}")

    def arguments_rule(self, arguments: ArgumentRules) -> str:
        """Returns the rule for one function's arguments. The default is JSON."""
        return arguments.json(arguments.root)

    def required_rule(self, rules: MarkupRules, calls: str) -> str:
        """Returns the rule for an answer that consists of `calls`."""
        return f"{rules.literal(self.before + self.lead)} {calls}"

    def optional_rule(self, rules: MarkupRules, calls: str) -> str:
        """Returns the rule for free text in which anything that opens a call must be valid."""
        text = "TEXT"
        start = self.before + self.lead
        choices = []
        if self.bare:
            text = rules.grammar.terminal(rf"TEXT & ~(/\s*/ {dumped(self.bare)} TEXT)")
            choices.append(f"{rules.literal(start[start.index(self.bare) :])} {calls}")
        for opener, rest in self.openers.items():
            choices.append(f"{rules.text_until(opener, text)} {rules.literal(rest)} {calls}")
        return " | ".join([self.answer_rule(rules, text), *choices])

    def answer_rule(self, rules: MarkupRules, content: str) -> str:
        """Returns the rule for an answer that has `content` and no calls."""
        return content

    def _write_call(self, call: Call, index: int) -> str:
        function = call["function"]

        def filled(markup: str) -> str:
            markup = markup.replace("{name}", function["name"])
            return markup.replace("{index}", str(index)).replace("{id}", call["id"])

        return filled(self.head) + self.write_arguments(function["arguments"]) + filled(self.tail)


@dataclass(frozen=True, kw_only=True)
class Listed(Syntax):
    """A syntax in which one opener can introduce a whole list of calls."""

    starts: tuple[str, ...]  # that opener, and others that models write in its place

    @cached_property
    def openers(self) -> dict[str, str]:
        rest = (self.before + self.lead).removeprefix(self.starts[0])
        # An opener such as `functools[` already includes the list's bracket.
        return {opener: rest.removeprefix(opener[-1]) for opener in self.starts}

    @cached_property
    def closers(self) -> tuple[str, ...]:
        return ()
