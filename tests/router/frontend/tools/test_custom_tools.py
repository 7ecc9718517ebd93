import json
import re
from itertools import product

import llguidance
import llguidance.hf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixserve.router.frontend.grammars.lark_regex import regex_of
from prefixserve.router.frontend.tools.custom import InputReader
from support.agent_replies import RESPONSES, call, pieces, whole
from support.api_server import ApiServer, generating_model
from support.checkpoints import tiny_tokenizer

EDITS = r"""
start: "*** Begin" LF edit+ "*** End" LF?  // one edit or more
edit: "Add: " path LF line+
    | "Delete: " path LF
path: /(.+)/
line: "+" /(.*)/ LF -> line
%import common.LF
"""


@pytest.fixture(scope="module")
def accepts():
    tokenizer = tiny_tokenizer()
    vocabulary = llguidance.hf.from_tokenizer(tokenizer)

    def accepts(grammar, text):
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()

    return accepts


@given(st.text('a"\\\n/u\u00e9\U0001f30d'), st.booleans(), st.integers(1, 7))
def test_a_calls_text_is_read_however_its_arguments_are_cut(text, ascii, size):
    reader, arguments = InputReader(), json.dumps({"input": text, "b": "c"}, ensure_ascii=ascii)
    assert "".join(map(reader.feed, pieces(arguments, size))) + reader.rest() == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [(r'{"patch": "a\ud83c\ud83c!"}', "a\ufffd\ufffd!"), ('{"input": 3}', '{"input": 3}')],
)
def test_arguments_of_another_form_lose_nothing(arguments, text):
    reader = InputReader()
    assert "".join(map(reader.feed, arguments)) + reader.rest() == text


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "a" ("." | b)* ["a"]\nb: "bb"',
        'start: B{1,2} "."?\nB: /a|b/',
        'start: "a."+ -> x\n | "B"i',
    ],
)
def test_a_regular_grammars_regex_accepts_what_llguidance_does(accepts, grammar):
    regex = re.compile(regex_of(grammar))
    for text in ("".join(each) for size in (1, 2, 3, 4) for each in product("ab.", repeat=size)):
        assert bool(regex.fullmatch(text)) == accepts(grammar, text), text


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "(" start? ")"',
        'start: "a"\n%ignore " "',
        "start: missing",
        "| /",
        "start: r0\n" + "".join(f"r{at}: r{at + 1} r{at + 1}\n" for at in range(30)) + 'r30: "a"',
    ],
    ids=["recursive", "ignoring", "undefined", "nonsense", "exponential"],
)
def test_any_other_grammar_has_no_regex(grammar):
    assert regex_of(grammar) is None


def test_a_custom_tools_grammar_is_enforced_inside_its_call(api, script, accepts):
    form = {"type": "grammar", "syntax": "lark", "definition": EDITS}
    whole(api, RESPONSES, tools=[{"type": "custom", "name": "patch", "format": form}])
    good = '*** Begin\nAdd: a.py\n+print("\\t")\nDelete: b\n*** End\n'
    assert accepts(script.last.grammar, "Here.\n" + call("patch", input=good))
    assert not accepts(script.last.grammar, call("patch", input=good.replace("+", "-")))


def test_a_custom_tools_grammar_is_enforced_in_a_format_with_unescaped_strings(
    tiny_model, script, accepts
):
    def written(text):
        inside = f"<function=patch>\n<parameter=input>\n{text}\n</parameter>\n</function>"
        return f"<tool_call>\n{inside}\n</tool_call>"

    good, form = (
        '*** Begin\nAdd: a.py\n+"a"\n*** End',
        {"type": "grammar", "syntax": "lark", "definition": EDITS},
    )
    script.script = pieces(written(good))
    with ApiServer(generating_model(tiny_model, script, tool_format="qwen3_coder")) as server:
        reply = whole(
            server, RESPONSES, tools=[{"type": "custom", "name": "patch", "format": form}]
        )
    assert [item["input"] for item in reply["output"]] == [good]
    assert accepts(script.last.grammar, written(good))
    assert not accepts(script.last.grammar, written(good.replace("+", "-")))
