"""Builds the grammar of a whole answer: its reasoning, then formatted text or tool calls."""

from ..conversation import ToolUse
from ..grammars.builder import GrammarBuilder
from ..options.options import AnswerFormat, Language, StructuralTags
from .dialect import Dialect
from .reasoning import ReasoningBlock, Thinking
from .rules import MarkupRules
from .structural_tags import tag_markers, tagged_text_rule


def completion_grammar(grammar: GrammarBuilder, answer_format: AnswerFormat) -> str:
    """Returns the grammar of a completion, which has no reasoning or calls."""
    return grammar.start(_format_rule(grammar, answer_format), _field(answer_format))


def chat_grammar(
    grammar: GrammarBuilder,
    answer_format: AnswerFormat | None,
    thinking: Thinking,
    tool_use: ToolUse | None,
    dialect: Dialect,
) -> str | None:
    """Returns the grammar of a chat answer, or None if nothing in it is constrained."""
    rules = MarkupRules(grammar, dialect.markers(tool_use))
    syntax = dialect.form.syntax
    choices = []
    if answer_format is not None and not (tool_use and tool_use.required):
        choices.append(syntax.answer_rule(rules, _format_rule(grammar, answer_format)))
    if tool_use and tool_use.enforced:
        rule = syntax.required_rule if tool_use.required or choices else syntax.optional_rule
        choices.append(rule(rules, syntax.calls_rule(rules, tool_use)))
    if not choices:
        return None
    start = f"{_reasoning_rule(rules, thinking, dialect.block)} ({' | '.join(choices)})"
    return grammar.start(start, "tools" if tool_use else _field(answer_format))


def format_token_ids(grammar: GrammarBuilder, answer_format: AnswerFormat | None) -> frozenset[int]:
    """Returns the special tokens that a format spells, which must stay in the answer's text."""
    if isinstance(answer_format, StructuralTags):
        return tag_markers(grammar, answer_format).shown
    return frozenset()


def _format_rule(grammar: GrammarBuilder, answer_format: AnswerFormat) -> str:
    if isinstance(answer_format, Language):
        return grammar.language(answer_format, _field(answer_format))
    if isinstance(answer_format, StructuralTags):
        return tagged_text_rule(grammar, answer_format, _field(answer_format))
    schema = {"type": "object"} if answer_format.definition is None else answer_format.definition
    field = _field(answer_format)
    return grammar.json(grammar.enforceable(schema, field, bool(answer_format.strict)), field)


def _field(answer_format: AnswerFormat | None) -> str:
    """Returns the request field that an error about the format should name."""
    return "structured_outputs" if isinstance(answer_format, Language) else "response_format"


def _reasoning_rule(rules: MarkupRules, thinking: Thinking, block: ReasoningBlock | None) -> str:
    """Returns the rule for what remains of the reasoning block, whose text is free."""
    if block is None or thinking is Thinking.OVER:
        return ""
    rest = f"{rules.text_until(block.closer)} SPACE?"
    return rest if thinking is Thinking.OPEN else f"({rules.literal(block.opener)} {rest})?"
