"""Building an llguidance grammar, within the limits on its schemas."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ....configs.api import Limits
from ....workers.common.llguidance_stack import on_deep_stack
from ....workers.common.protocol.errors import InvalidRequest
from ..options.options import Language
from ..options.validation import check_count
from ..templates.tokenizer import Tokenizer
from .checking import OverBudget, cpu_budget, problem_of
from .enforcing import enforceable
from .tree import Schema

_SPACE = r"[\x20\x0A\x0D\x09]{1,16}"


class GrammarBuilder:
    """Lark rules, collected as each part of an answer is described."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self._tokenizer, self._limits = tokenizer, limits
        self.unenforced: set[str] = set()  # keywords
        self._schemas: list[tuple[str, str, str]] = []  # field, owner and text
        self._bytes = self._properties = 0
        self._numbers = itertools.count()
        self._rules = [r"TEXT: /(?s:.*)/", f"SPACE: /{_SPACE}/"]

    @contextmanager
    def metered(self, field: str) -> Iterator[None]:
        """All the checks inside share one budget: their number depends on what is wrong."""
        seconds = self._limits.schema_cpu_s
        try:
            with cpu_budget(seconds):
                yield
        except OverBudget:
            reason = f"checking it takes over this server's {seconds:g} seconds. Simplify it."
            raise _unenforceable(field, "", reason) from None

    def enforceable(
        self,
        schema: Schema,
        field: str,
        strict: bool,
        whose: str = "",
        otherwise: Schema | None = None,
    ) -> Schema:
        """What `json` can take of a client's schema. With `strict`, all of it or an error."""
        GrammarBuilder(self._tokenizer, self._limits).count(schema, field)  # before any work on it
        most, unenforced, problem = enforceable(schema)
        if problem:
            if strict or otherwise is None:
                raise _unenforceable(field, whose, problem)
            self.unenforced.add("parameters")
            return otherwise
        for keyword, reason in unenforced.items():
            self.leave_out(keyword, reason, field, strict, whose)
        return most

    def leave_out(self, keyword: str, reason: str, field: str, strict: bool, whose: str) -> None:
        if strict:
            remedy = f"Leave out {keyword}, or turn strict off."
            raise _unenforceable(field, whose, f"{reason.rstrip('.')}. {remedy}")
        self.unenforced.add(keyword)

    def json(self, schema: Schema, field: str, whose: str = "") -> str:
        self.count(schema, field)
        text = json.dumps(schema | {"x-guidance": {"whitespace_pattern": _SPACE}})
        self._schemas.append((field, whose, text))
        return self.rule(f"%json {text}")

    def count(self, schema: Schema, field: str) -> None:
        """Against the limits."""
        self._bytes += len(json.dumps(schema))
        check_count(field, self._bytes, self._limits.schema_bytes, "bytes of schema")
        self._properties += _count_properties(schema)
        check_count(field, self._properties, self._limits.schema_properties, "schema properties")

    def language(self, language: Language, field: str) -> str:
        size = len(language.model_dump_json(exclude_none=True))
        check_count(field, size, self._limits.schema_bytes, "bytes")
        if language.choice is not None:
            return self.rule(
                " | ".join(json.dumps(each, ensure_ascii=False) for each in language.choice)
            )
        if language.grammar is None:
            return self.rule(f"/{regex_to_lark(language.regex or '', use_ascii='')}/")
        try:
            return self.rule(f"%lark {{\n{any_to_lark(language.grammar)}\n}}")
        except Exception as error:  # the converter raises the base class
            raise _unenforceable(field, "", str(error)[:500]) from None

    def rule(self, definition: str, attributes: str = "") -> str:
        return self.define(self.new_name(), definition, attributes)

    def terminal(self, definition: str) -> str:
        return self.define(self.new_name().upper(), definition)

    def new_name(self) -> str:
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, definition: str, attributes: str = "") -> str:
        self._rules.append(f"{name}{attributes}: {definition}")
        return name

    def start(self, definition: str, field: str) -> str:
        grammar = "\n".join([f"start: {definition}", *self._rules])
        if (problem := _problem(grammar)) is None:
            return grammar
        for own_field, whose, text in self._schemas:
            if own_problem := _problem(f'{{"grammars": [{{"json_schema": {text}}}]}}'):
                raise _unenforceable(own_field, whose, own_problem)
        raise _unenforceable(field, "", problem)


def _count_properties(value: Any) -> int:
    """The time to compile an object grows faster than the number of names in it."""
    if isinstance(value, list):
        return sum(map(_count_properties, value))
    if not isinstance(value, dict):
        return 0
    names = (value.get("properties"), value.get("required"))
    own = max(len(each) if isinstance(each, (dict, list)) else 0 for each in names)
    return own + sum(map(_count_properties, value.values()))


def _problem(grammar: str) -> str | None:
    return on_deep_stack(lambda: problem_of(grammar))


def _unenforceable(field: str, whose: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"The schema{whose} in {field} cannot be enforced: {reason}", field)
