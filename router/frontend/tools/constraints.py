"""The grammar of a whole answer: its reasoning, then text of some format or tool calls."""

from ..conversation import ToolUse
from ..grammars.builder import GrammarBuilder
from ..options.options import AnswerFormat, Language
from .dialect import Dialect
from .reasoning import ReasoningBlock, Thinking
from .rules import Rules


def completion_grammar(grammar: GrammarBuilder, wanted: AnswerFormat) -> str:
    return grammar.start(_formatted(grammar, wanted), _field(wanted))


def chat_grammar(
    grammar: GrammarBuilder,
    wanted: AnswerFormat | None,
    thinking: Thinking,
    use: ToolUse | None,
    dialect: Dialect,
) -> str | None:
    rules, syntax, choices = Rules(grammar, dialect.markers(use)), dialect.form.syntax, []
    if wanted is not None and not (use and use.required):
        choices.append(syntax.answer_rule(rules, _formatted(grammar, wanted)))
    if use and use.enforced:
        rule = syntax.required_rule if use.required or choices else syntax.optional_rule
        choices.append(rule(rules, syntax.calls_rule(rules, use)))
    if not choices:
        return None
    start = f"{_reasoning(rules, thinking, dialect.block)} ({' | '.join(choices)})"
    return grammar.start(start, "tools" if use else _field(wanted))


def _formatted(grammar: GrammarBuilder, wanted: AnswerFormat) -> str:
    if isinstance(wanted, Language):
        return grammar.language(wanted, _field(wanted))
    schema = {"type": "object"} if wanted.definition is None else wanted.definition
    field = _field(wanted)
    return grammar.json(grammar.enforceable(schema, field, bool(wanted.strict)), field)


def _field(wanted: AnswerFormat | None) -> str:
    return "structured_outputs" if isinstance(wanted, Language) else "response_format"


def _reasoning(rules: Rules, thinking: Thinking, block: ReasoningBlock | None) -> str:
    if block is None or thinking is Thinking.OVER:
        return ""
    rest = f"{rules.text_until(block.closer)} SPACE?"
    return rest if thinking is Thinking.OPEN else f"({rules.literal(block.opener)} {rest})?"
