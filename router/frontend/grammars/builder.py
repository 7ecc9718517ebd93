"""Builds one request's llguidance grammar, within the server's limits on schemas."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llguidance import regex_to_lark

from ....configs.api import Limits
from ....workers.common.llguidance_stack import on_deep_stack
from ....workers.common.protocol.errors import InvalidRequest
from ..options.options import Language
from ..options.validation import check_count
from ..templates.tokenizer import Tokenizer
from .checking import OverBudget, cpu_budget, problem_of
from .enforcing import enforceable
from .gbnf import as_lark
from .tree import Schema

_SPACE = r"[\x20\x0A\x0D\x09]{1,16}"


class GrammarBuilder:
    """Collects Lark rules as each part of an answer is described. `start` finishes them.

    Methods that define a rule return its name. Two arguments only go into error messages: `field`
    is the request field that holds a schema, and `owner` follows the words "The schema", as in " of
    get_weather".
    """

    def __init__(self, tokenizer: Tokenizer, limits: Limits) -> None:
        self.tokenizer = tokenizer
        self._limits = limits
        self.unenforced: set[str] = set()  # the schemas' keywords that the grammar leaves out
        self._schemas: list[tuple[str, str, str]] = []  # field, owner and text
        self._bytes = self._properties = 0
        self._numbers = itertools.count()
        self._rules = [r"TEXT: /(?s:.*)/", f"SPACE: /{_SPACE}/"]

    @contextmanager
    def metered(self, field: str) -> Iterator[None]:
        """Makes all the grammar checks inside the block share one budget of CPU time.

        A limit for each check would not bound the total, since a faulty schema needs many checks.
        """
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
        owner: str = "",
        otherwise: Schema | None = None,
        remedy: str = "",
    ) -> Schema:
        """Returns the part of a client's schema that `json` can enforce, and records the rest.

        With `strict`, anything left out is an error. `otherwise` stands in for a schema that cannot
        be enforced at all. `remedy` is an error's advice, if the client did not choose `strict`.
        """
        # Refuse an oversized schema before any work on it. `json` adds it to our own totals later.
        GrammarBuilder(self.tokenizer, self._limits).count(schema, field)
        relaxed, unenforced, problem = enforceable(schema)
        if problem:
            if strict or otherwise is None:
                raise _unenforceable(field, owner, problem)
            self.unenforced.add("parameters")
            return otherwise
        for keyword, reason in unenforced.items():
            self.leave_out(keyword, reason, field, strict, owner, remedy)
        return relaxed

    def leave_out(
        self, keyword: str, reason: str, field: str, strict: bool, owner: str, remedy: str = ""
    ) -> None:
        """Records a keyword as unenforced or, with `strict`, refuses the request."""
        if strict:
            remedy = remedy or f"Leave out {keyword}, or turn strict off."
            raise _unenforceable(field, owner, f"{reason.rstrip('.')}. {remedy}")
        self.unenforced.add(keyword)

    def json(self, schema: Schema, field: str, owner: str = "") -> str:
        """Defines a rule for the JSON values that match an enforceable schema."""
        self.count(schema, field)
        text = json.dumps(schema | {"x-guidance": {"whitespace_pattern": _SPACE}})
        self._schemas.append((field, owner, text))
        return self.rule(f"%json {text}")

    def count(self, schema: Schema, field: str) -> None:
        """Adds a schema to the request's totals, which must stay within the limits."""
        self._bytes += len(json.dumps(schema))
        check_count(field, self._bytes, self._limits.schema_bytes, "bytes of schema")
        self._properties += _count_properties(schema)
        check_count(field, self._properties, self._limits.schema_properties, "schema properties")

    def language(self, language: Language, field: str) -> str:
        """Defines a rule for a list of choices, a regular expression, or a client's grammar."""
        size = len(language.model_dump_json(exclude_none=True))
        check_count(field, size, self._limits.schema_bytes, "bytes")
        if language.choice is not None:
            return self.rule(
                " | ".join(json.dumps(each, ensure_ascii=False) for each in language.choice)
            )
        if language.grammar is None:
            return self.rule(f"/{regex_to_lark(language.regex or '', use_ascii='')}/")
        try:
            return self.rule(f"%lark {{\n{as_lark(language.grammar)}\n}}")
        except Exception as error:  # the converter raises the base class
            raise _unenforceable(field, "", str(error)[:500]) from None

    def rule(self, definition: str, attributes: str = "") -> str:
        """Defines a rule under a new name, with Lark `attributes` such as `[lazy]`."""
        return self.define(self.new_name(), definition, attributes)

    def terminal(self, definition: str) -> str:
        """Defines a terminal, which the lexer matches as one regular expression."""
        return self.define(self.new_name().upper(), definition)

    def new_name(self) -> str:
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, definition: str, attributes: str = "") -> str:
        self._rules.append(f"{name}{attributes}: {definition}")
        return name

    def start(self, definition: str, field: str) -> str:
        """Returns the whole grammar, with `definition` as its start rule.

        If it does not compile, the error names the schema that is at fault, where one is.
        """
        grammar = "\n".join([f"start: {definition}", *self._rules])
        if (problem := _problem(grammar)) is None:
            return grammar
        for schema_field, owner, text in self._schemas:
            if schema_problem := _problem(f'{{"grammars": [{{"json_schema": {text}}}]}}'):
                raise _unenforceable(schema_field, owner, schema_problem)
        raise _unenforceable(field, "", problem)


def _count_properties(value: Any) -> int:
    """Counts the property names in a schema, at every depth.

    They are limited because the time to compile an object grows faster than their number.
    """
    if isinstance(value, list):
        return sum(map(_count_properties, value))
    if not isinstance(value, dict):
        return 0
    names = (value.get("properties"), value.get("required"))
    own = max(len(each) if isinstance(each, (dict, list)) else 0 for each in names)
    return own + sum(map(_count_properties, value.values()))


def _problem(grammar: str) -> str | None:
    return on_deep_stack(lambda: problem_of(grammar))


def _unenforceable(field: str, owner: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"The schema{owner} in {field} cannot be enforced: {reason}", field)
