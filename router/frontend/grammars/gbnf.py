"""Converts llama.cpp's GBNF to the Lark that llguidance compiles.

llguidance has a converter, but it copies names, escapes and repetitions to Lark as they are
written, where some are invalid and some mean another thing. Its parser is corrected here.
"""

import json
import re

from llguidance import gbnf_to_lark as base

_ESCAPE = re.compile(r'\\(x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|["\\\[\]nrt-])')
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_ANY_CHARACTER = r"[\s\S]"


def as_lark(grammar: str) -> str:
    """Returns a client's grammar, which is in Lark or GBNF, in Lark."""
    if base.is_lark_syntax(grammar) and not re.search(r"(?m)^\s*root\s*::=", grammar):
        return grammar
    rules = _Parser().parse(grammar)
    _number(rules)
    base.resolve(rules)
    return "\n".join(f"{rule.name}: {rule.alternatives}" for rule in rules.values())


def _number(rules: dict[str, base.RuleNode]) -> None:
    """Renames every rule but `root`, with a prefix and a unique number.

    GBNF names may differ only in case, which the conversion loses, and Lark reserves `start`.
    """
    names = {name: f"r_{name}_{number}" for number, name in enumerate(rules)} | {"root": "root"}
    pending: list[base.ASTNode] = list(rules.values())
    rules.clear()
    while pending:
        node = pending.pop()
        pending += node.children()
        if isinstance(node, base.RuleNode | base.RuleRefNode):
            node.name = names.get(node.name, node.name)
        if isinstance(node, base.RuleNode):
            rules[node.name] = node


class _Repetition(base.RepetitionNode):
    def is_atomic(self) -> bool:
        return False  # Lark needs parentheses to repeat it again.

    def __str__(self) -> str:
        return '""' if self.max_times == 0 else super().__str__()


class _Parser(base.GrammarParser):
    def _parse_literal(self, pos: base.Position) -> tuple[base.ASTNode, base.Position]:
        characters = []
        pos = pos.advance()
        while pos.current() != '"':
            character, pos = _character(pos)
            characters.append(character)
        quoted = json.dumps("".join(characters), ensure_ascii=False).replace("\x7f", r"\u007f")
        return base.LiteralNode(quoted[1:-1]), pos.advance()

    def _parse_char_class(self, pos: base.Position) -> tuple[base.ASTNode, base.Position]:
        negation = "^" if pos.peek(2) == "[^" else ""
        pos = pos.advance(1 + len(negation))
        ranges = []
        while pos.current() != "]":
            first, pos = _character(pos)
            last = first
            if pos.current() == "-" and pos.peek(2) != "-]":
                last, pos = _character(pos.advance())
            ranges.append(rf"\x{{{ord(first):x}}}-\x{{{ord(last):x}}}")
        return base.RegexNode(f"[{negation}{''.join(ranges)}]"), pos.advance()

    def _parse_repetition(self, pos: base.Position, nodes: list[base.ASTNode]) -> base.Position:
        """Reads the operators after an item. This is called for every item, so it mends `.` too."""
        if nodes[-1] == base.RegexNode("."):
            nodes[-1] = base.RegexNode(_ANY_CHARACTER)  # In GBNF it matches a line break too.
        while (end := super()._parse_repetition(pos, nodes)).pos != pos.pos:
            nodes[-1] = _Repetition(**vars(nodes[-1]))
            pos = self._skip_space(end, allow_newlines=False)
        return pos


def _character(pos: base.Position) -> tuple[str, base.Position]:
    """Reads one character of a literal or a class, which may be escaped."""
    if not pos.current():
        raise base.GbnfToLarkError(pos, "Unexpected end of input")
    if pos.current() != "\\":
        return pos.current(), pos.advance()
    if not (escape := _ESCAPE.match(pos.text, pos.pos)):
        raise base.GbnfToLarkError(pos, "Invalid escape sequence")
    name, digits = escape[1][0], escape[1][1:]
    character = chr(int(digits, 16)) if digits else _CONTROLS.get(name, name)
    return character, pos.advance(len(escape[0]))
