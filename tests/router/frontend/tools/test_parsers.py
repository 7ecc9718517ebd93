"""Tool calls and reasoning, read from text that is cut anywhere."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixserve.router.frontend.events import CallArguments, Finish
from prefixserve.router.frontend.tools.reasoning import Thinking
from support.formats import parser_for, read

FUNCTIONS = [{"name": "f"}, {"name": "g"}]
TRICKY = json.dumps({"s": '}</tool_call>"\\', "o": {"a": [1, {}]}})


def parse(form, pieces, finish="stop", parallel=True):
    result = read(parser_for(form, FUNCTIONS, parallel=parallel), pieces, finish)
    return result.content, result.calls, result.finish == "tool_calls"


def think(state, pieces):
    result = read(parser_for("hermes", None, state), pieces)
    return result.reasoning, result.content


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


F = '{"name": "f", "arguments": {"x": 1}}'
LLAMA_F = '{"name": "f", "parameters": {"x": 1}}'
CALLED_F = ("f", '{"x": 1}')


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        ("hermes", " a < b <tool ", " a < b <tool ", []),
        ("hermes", f"Let me see.\n\n{tagged(F)}\n", "Let me see.", [CALLED_F]),
        ("hermes", f"{tagged(F)}\n{tagged(F)}\nDone.", "\nDone.", [CALLED_F] * 2),
        ("hermes", tagged(f'{{"name":"g","arguments":{TRICKY}}}'), "", [("g", TRICKY)]),
        ("hermes", tagged('{"name": "g"}'), "", [("g", "{}")]),
        ("hermes", tagged('{"arguments": {"x": 1}, "name": "f"}'), "", [CALLED_F]),
        ("hermes", tagged('{"name": "f", "arguments": "{\\"x\\": 1}"}'), "", [CALLED_F]),
        ("hermes", tagged(f"[{F}, {F}]"), "", [CALLED_F] * 2),
        ("hermes", tagged(F[:-1]), "", [CALLED_F]),
        ("hermes", f"<tool_call>{F}", "", [CALLED_F]),
        ("hermes", tagged("{broken}"), "{broken}", []),
        ("hermes", "<tool_call>f()</tool_call>", "f()", []),
        ("hermes", "<tool_response>\nIt is 3.\n</tool_response>", "It is 3.", []),
        ("llama3", f" {LLAMA_F}\n", "", [CALLED_F]),
        ("llama3", f"{LLAMA_F}; {LLAMA_F}", "", [CALLED_F] * 2),
        ("llama3", '{"type": "function", ' + LLAMA_F[1:], "", [CALLED_F]),
        ("llama3", '{"name": "Ann", "age": 3} ok', '{"name": "Ann", "age": 3} ok', []),
        ("llama3", '{"city": "Oslo"}', '{"city": "Oslo"}', []),
        ("llama3", f"Like {LLAMA_F}", f"Like {LLAMA_F}", []),
    ],
)
def test_calls_are_read_from_whole_text_and_from_single_characters(form, text, content, calls):
    assert parse(form, [text]) == parse(form, text) == (content, calls, bool(calls))


@pytest.mark.parametrize(("form", "text"), [("hermes", tagged(F)), ("llama3", LLAMA_F)])
def test_a_call_cut_at_any_point_leaves_no_markup_in_the_content(form, text):
    for end in range(len('{"name"') if form == "llama3" else 0, len(text)):
        content, calls, _ = parse(form, text[:end], finish="length")
        assert content == ""
        assert all(name == "f" and CALLED_F[1].startswith(part) for name, part in calls)


def test_arguments_are_passed_on_before_the_call_ends():
    parser = parser_for("hermes", FUNCTIONS)
    start, first = parser.feed('<tool_call>{"name": "f", "arguments": {"x', [], None)
    assert (start.name, first) == ("f", CallArguments(0, '{"x'))
    assert parser.feed('": 1', [], None) == [CallArguments(0, '": 1')]
    assert parser.feed("", [], "stop") == [Finish("stop")]


def test_only_the_first_call_counts_when_parallel_calls_are_off():
    assert parse("hermes", tagged(F) * 2, parallel=False) == ("", [CALLED_F], True)


@pytest.mark.parametrize(
    ("state", "text", "parts"),
    [
        (Thinking.POSSIBLE, "\n<think>\na < b\n</think>\n\nYes. ", ("a < b", "Yes. ")),
        (Thinking.POSSIBLE, "<think>\n\n</think>\n\nYes", ("", "Yes")),
        (Thinking.POSSIBLE, " Use <think> tags", ("", " Use <think> tags")),
        (Thinking.POSSIBLE, "<thin", ("", "<thin")),
        (Thinking.POSSIBLE, "<think>cut short\n", ("cut short", "")),
        (Thinking.OPEN, "hm</think>a</think>b", ("hm", "a</think>b")),
    ],
)
def test_reasoning_is_parted_from_the_answer(state, text, parts):
    assert think(state, [text]) == think(state, text) == parts


FRAGMENTS = ["<tool_call>", "</tool_call>", "<think>", "</think>", F, LLAMA_F, '{"name": "f"']
FRAGMENTS += [', "arguments": ', '"k"', *'{}[]"\\<; \nx']


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    st.integers(1, 9),
    st.sampled_from(["stop", "length"]),
)
def test_no_cutting_of_any_text_changes_what_is_read(text, size, finish):
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    for form in ("hermes", "llama3"):
        assert parse(form, pieces, finish) == parse(form, [text], finish)
    for state in Thinking:
        assert think(state, pieces) == think(state, [text])
