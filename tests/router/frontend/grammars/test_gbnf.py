"""GBNF means what it does in llama.cpp, and no error advises a setting of llguidance's."""

import llguidance.hf
import pytest
from llguidance import LLMatcher

from prefixserve.router.frontend.grammars.gbnf import as_lark
from support.checkpoints import tiny_tokenizer
from support.replies import CHAT, post, refusal, whole

TOKENIZER = llguidance.hf.from_tokenizer(tiny_tokenizer())


def matches(grammar, text):
    matcher = LLMatcher(TOKENIZER, as_lark(grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(TOKENIZER.tokenize_str(text)) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "accepted", "refused"),
    [
        ('root ::= "a" ([0-9]+)?', ["a", "a12"], ["ab"]),
        ('root ::= ("a"{2})* "b"+? "c"{0}', ["", "aaaabb"], ["aaa", "c"]),
        (r'root ::= "\u0041\x42\[\U0001F600" [\u0061-\u0063]', ["AB[😀b"], ["AB[😀d"]),
        ("root ::= . .", ["\n\n", "aé"], ["a"]),
        (r"root ::= [a&&b~~/^-] [^\]\n]", ["&a", "-[", "/b"], ["ca", "a]", "a\n"]),
        ('root ::= start aB a-b\nstart ::= "1"\naB ::= "2"\na-b ::= "3"', ["123"], ["132"]),
        ('# note\nroot ::= 1x | # other\n "b"\n1x ::= "(" root ")" | ', ["(b)", "()", ""], ["("]),
    ],
)
def test_gbnf_matches_what_it_says(api, grammar, accepted, refused):
    whole(api, CHAT, guided_grammar=grammar)
    assert [text for text in accepted + refused if matches(grammar, text)] == accepted


@pytest.mark.parametrize("grammar", ['root ::= "a', r'root ::= "\q"', "root ::= missing"])
def test_invalid_gbnf_is_refused(api, grammar):
    assert "cannot be enforced" in refusal(post(api, CHAT, guided_grammar=grammar)).message


def test_an_error_advises_only_what_the_request_can_change(api):
    schema = {"oneOf": [{"type": "integer"}, {"type": "number"}]}
    form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    message = refusal(post(api, CHAT, response_format=form)).message
    assert "anyOf" in message and "coerce_one_of" not in message
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "(?=a)a"}}
    tool = {"type": "custom", "custom": {"name": "f", "format": grammar}}
    message = refusal(post(api, CHAT, tools=[tool])).message
    assert "grammar" in message and "strict" not in message
