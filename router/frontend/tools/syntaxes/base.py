"""What all ways of writing calls share: the markup round each call, and round a turn's calls."""

import re
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

from ...conversation import ToolUse
from ..answer import Answer
from ..reader import Reader, Step
from ..rules import Arguments, Rules
from ..values import dumped

Call = dict[str, Any]  # as templates get it: an id, and a function with a name and arguments
KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"  # of an argument that its schema does not list


def tags(markup: str) -> tuple[str, ...]:
    """Models are careless with the white space between tags, so each is looked for alone."""
    return tuple(filter(None, re.split(r"\s*\n\s*|(?<=>)(?=<)", markup)))


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """A turn's calls are `before`, each call's `head`, arguments and `tail`, and `after`.

    These are given as the model's template writes them, with `{name}`, `{id}` and `{index}`.
    """

    before: str = ""
    head: str
    tail: str = ""
    between: str = ""
    after: str = ""
    bare: str = ""  # an answer that starts with this may be calls, though it has no opener
    strays: tuple[str, ...] = ()  # other markup, which is dropped from the content

    @cached_property
    def markup(self) -> list[str]:
        fields = (each if isinstance(each, tuple) else (each,) for each in astuple(self))
        return [text for each in fields for text in each if isinstance(text, str)]

    @cached_property
    def lead(self) -> str:
        """What comes before each call's name."""
        return self.head.partition("{name}")[0]

    @cached_property
    def openers(self) -> dict[str, str]:
        """Each marker that begins calls, and what follows it up to the first name."""
        start = self.before + self.lead
        return {tag: start.partition(tag)[2] for tag in tags(start)}

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """Those that are left when a call has been read."""
        return tags(self.tail)[1:] + tags(self.after)

    def write(self, calls: list[Call]) -> str:
        written = (self._write_call(call, index) for index, call in enumerate(calls))
        return self.before + self.between.join(written) + self.after

    @property
    def takes_any_arguments(self) -> bool:
        """Whether they are JSON, and so need not be an object to be written."""
        return self.write_arguments({"a": "b"}) == dumped({"a": "b"})

    def write_arguments(self, arguments: Any) -> str:
        return dumped(arguments)

    def read(self, reader: Reader, answer: Answer) -> Step[None]:
        """The rest of an answer: text, and the calls in it."""
        if self.bare:
            answer.say((yield from reader.skip()))
            if (yield from reader.peek(self.bare)):
                yield from self.read_calls(reader, answer, None)
        markers = (*self.openers, *self.closers, *answer.strays)
        while tag := (yield from reader.until(markers, answer.say, tidy=True)):
            answer.markup()
            if tag in self.openers:
                yield from self.read_calls(reader, answer, tag)

    def read_calls(self, reader: Reader, answer: Answer, opener: str | None) -> Step[None]:
        """From an opener to the end of a call. Text on the way is content only if none comes."""
        last, skipped = list(self.openers)[-1], list[str]()
        while opener in self.openers and opener != last:
            opener = yield from reader.until((*self.openers, *self.closers), skipped.append)
        if opener == last:
            yield from self.read_call(reader, answer)
        else:
            answer.garbled("".join(skipped).strip(), opener is None and reader.cut)

    def read_call(self, reader: Reader, answer: Answer) -> Step[None]:
        raise NotImplementedError

    def calls_rule(self, rules: Rules, use: ToolUse) -> str:
        """A turn's calls, from the first one's name on."""
        rest = self.head.partition("{name}")[2]
        named = [
            f"{rules.literal(each.name + rest)} {self.arguments_rule(Arguments(rules, each))}"
            for each in use.functions
        ]
        call = rules.grammar.rule(f"{rules.either(named)} {rules.literal(self.tail)}")
        more = f"({rules.literal(self.between + self.lead)} {call})*" if use.parallel else ""
        return rules.grammar.rule(f"{call} {more} {rules.literal(self.after)}")

    def arguments_rule(self, arguments: Arguments) -> str:
        return arguments.json(arguments.root)

    def required_rule(self, rules: Rules, calls: str) -> str:
        return f"{rules.literal(self.before + self.lead)} {calls}"

    def optional_rule(self, rules: Rules, calls: str) -> str:
        """Free text, in which whatever `read` would take for a call is one."""
        text, start, choices = "TEXT", self.before + self.lead, []
        if self.bare:
            text = rules.grammar.terminal(rf"TEXT & ~(/\s*/ {dumped(self.bare)} TEXT)")
            choices.append(f"{rules.literal(start[start.index(self.bare) :])} {calls}")
        for opener, rest in self.openers.items():
            choices.append(f"{rules.text_until(opener, text)} {rules.literal(rest)} {calls}")
        return " | ".join([self.answer_rule(rules, text), *choices])

    def answer_rule(self, rules: Rules, content: str) -> str:
        """An answer with no calls."""
        return content

    def _write_call(self, call: Call, index: int) -> str:
        function = call["function"]
        head, tail = (
            each.replace("{name}", function["name"])
            .replace("{index}", str(index))
            .replace("{id}", call["id"])
            for each in (self.head, self.tail)
        )
        return head + self.write_arguments(function["arguments"]) + tail


@dataclass(frozen=True, kw_only=True)
class Listed(Syntax):
    """Calls whose only opener stands before them all."""

    starts: tuple[str, ...]  # that opener, and others that models write in its place

    @cached_property
    def openers(self) -> dict[str, str]:
        rest = (self.before + self.lead).removeprefix(self.starts[0])
        return {each: rest.removeprefix(each[-1]) for each in self.starts}

    @cached_property
    def closers(self) -> tuple[str, ...]:
        return ()
