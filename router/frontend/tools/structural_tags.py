"""Builds the grammar of vLLM's `structural_tag`: free text, with JSON between given tags."""

from ..grammars.builder import GrammarBuilder
from ..options.options import StructuralTags
from .markers import Markers
from .rules import MarkupRules


def tag_markers(grammar: GrammarBuilder, tags: StructuralTags) -> Markers:
    """Returns the model's added tokens that the tags spell."""
    texts = [text for each in tags.structures for text in (each.begin, each.end)]
    return Markers(grammar.tokenizer, texts)


def tagged_text_rule(grammar: GrammarBuilder, tags: StructuralTags, field: str) -> str:
    """Returns the rule for a text in which each trigger starts one of its structures."""
    grammar.count({"tags": [(each.begin, each.end) for each in tags.structures]}, field)
    rules = MarkupRules(grammar, tag_markers(grammar, tags))
    by_trigger: dict[str, list[str]] = {}
    for structure in tags.structures:
        trigger = min(filter(structure.begin.startswith, tags.triggers), key=len)
        schema = grammar.enforceable(structure.definition or {}, field, strict=False)
        opening = rules.literal(structure.begin.removeprefix(trigger), placeholders=False)
        closing = rules.literal(structure.end, placeholders=False)
        body = f"{opening} {grammar.json(schema, field)} {closing}"
        by_trigger.setdefault(trigger, []).append(body)
    tagged = [
        f"{rules.text_until(trigger)} {rules.either(bodies)}"
        for trigger, bodies in by_trigger.items()
    ]
    return grammar.rule(f"{rules.either(tagged)}* TEXT")
