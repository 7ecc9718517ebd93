"""Histories that agents send, on small templates with the habits of real ones."""

from datetime import date

import pytest

from prefixserve.router.frontend.conversation import Conversation
from prefixserve.router.frontend.options.validation import validated
from prefixserve.router.frontend.templates.chat_template import ChatTemplate
from support.api_server import generating_model
from support.formats import byte_tokenizer, parser_for, read

TOOLS = [{"type": "function", "function": {"name": "f"}}]
LISTS = "{% for t in tools or [] %}T:{{ t.function.name }}|{% endfor %}"
TURN = "{{ m.role }}:{{ m.content }}"
CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.id }}]{% endfor %}"
ALTERNATES = (
    "{% set n = namespace(user=true) %}{% for m in messages[messages[0].role == 'system':] %}"
    "{% if m.role != 'tool' and not m.tool_calls %}{% if (m.role == 'user') != n.user %}"
    "{{ raise_exception('Take turns.') }}{% endif %}{% set n.user = not n.user %}{% endif %}"
    "{% endfor %}"
)


def each(body, start=LISTS, sign=""):
    return f"{{# {sign} #}}{start}{{% for m in messages %}}{body}|{{% endfor %}}"


def said(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def called(*ids, arguments="{}", **fields):
    calls = [{"id": id, "function": {"name": "f", "arguments": arguments}} for id in ids]
    return said("assistant", tool_calls=calls, **fields)


def result(id, content="r"):
    return said("tool", content, tool_call_id=id)


def prompt(source, *messages, tools=None, today=None):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = source
    conversation = validated(Conversation, {"messages": list(messages), "tools": tools})
    return ChatTemplate(tokenizer, "auto", today).render(conversation, {})


USER, REPLY = said("user", "u"), said("assistant", "a")


def test_a_template_that_takes_any_history_gets_it_unchanged():
    history = [USER, USER, REPLY, said("system", "s"), USER]
    assert prompt(each(TURN), *history) == "user:u|user:u|assistant:a|system:s|user:u|"


def test_turns_are_made_to_alternate_for_a_template_that_insists():
    source = each(CALLS + TURN, ALTERNATES + LISTS, "[TOOL_CALLS][ARGS]")
    assert prompt(source, USER, USER) == "user:u\n\nu|"
    assert prompt(source, USER, called("1"), result("1"), USER).endswith(
        "tool:r|assistant:OK.|user:u|"
    )


@pytest.mark.parametrize(
    "late", ["", "{{ raise_exception('Too late.') }}"], ids=["drops", "refuses"]
)
def test_a_late_system_message_stays_in_its_place(late):
    source = each(
        f"{{% if m.role == 'system' and not loop.first %}}{late}{{% else %}}{TURN}{{% endif %}}"
    )
    first, second, third = (said("system", each) for each in "123")
    assert prompt(source, first, first, USER, second, REPLY, third, USER) == (
        "system:1\n\n1|user:u\n\n2|assistant:a|user:3\n\nu|"
    )


def test_a_system_message_survives_a_template_that_shows_it_only_with_a_final_question():
    body = "{% if m.role == 'user' and loop.last and messages[0].role == 'system' %}"
    body += "{{ messages[0].content }}\n\n{% endif %}{{ m.content if m.role != 'system' }}"
    source = each(body + CALLS, sign="[TOOL_CALLS]")
    assert prompt(source, said("system", "s"), USER, called("1"), result("1")).startswith("s\n\nu|")


def test_ids_take_the_form_that_the_template_wants():
    body = CALLS + "{{ m.tool_call_id }}"
    (own,) = read(
        parser_for("mistral", [{"name": "f"}]), "[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{}"
    ).ids
    history = [USER, called(own, "x-1"), result("x-1"), result(own)]
    _, calls, first, second, _ = prompt(each(body, sign="[TOOL_CALLS][CALL_ID]"), *history).split(
        "|"
    )
    assert calls == f"[f a1B2c3D4e][f {second}]" and first == "a1B2c3D4e"
    assert len(second) == 9 and second.isalnum()
    kimi = prompt(
        each(body, sign="<|tool_calls_section_begin|>"), *history, called("2"), result("2")
    )
    assert kimi.endswith("|functions.f:0|functions.f:1|[f functions.f:2]|functions.f:2|")


def test_harmony_gets_each_result_after_its_call_and_text_as_reasoning():
    source = each("{{ m.thinking }}" + TURN + CALLS, sign="<|channel|><|message|>")
    turn = called("1", "2", content="Wait.", reasoning="Hm.")
    assert prompt(source, USER, turn, result("1", "x"), result("2", "y")) == (
        "user:u|Hm.\n\nWait.assistant:[f 1]|tool:x|assistant:[f 2]|tool:y|"
    )


@pytest.mark.parametrize(
    "turn",
    [
        said("assistant", "a", reasoning_content="Hm."),
        said("assistant", "a", reasoning="Hm."),
        said("assistant", "a", thinking="Hm."),
        said("assistant", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "a"}]),
    ],
)
def test_past_reasoning_returns_under_any_of_its_names(turn):
    for name in ("reasoning_content", "reasoning", "thinking"):
        assert prompt(each(f"{{{{ m.{name} }}}}{{{{ m.content }}}}"), USER, turn) == "u|Hm.a|"
    parts = "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    parts += "{{ '[THINK]' ~ p.thinking if p.thinking else p.text }}{% endfor %}{% endif %}"
    assert prompt(each(parts), USER, turn) == "u|[THINK]Hm.a|"


def test_calls_are_written_as_text_for_a_template_that_drops_them():
    source = each(TURN, sign="<|tool_call|><|start_of_role|>")
    assert prompt(source, USER, called("1", arguments='{"a":1}'), result("1"), tools=TOOLS) == (
        'T:f|user:u|assistant:<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]|tool:r|'
    )


def test_a_template_that_lists_no_tools_is_told_of_them_in_its_own_format():
    text = prompt(each(TURN + CALLS, "", "<｜tool▁sep｜>"), USER, tools=TOOLS)
    assert '{"name": "f"}' in text and "FUNCTION<｜tool▁sep｜>{ARGUMENTS}" in text
    assert prompt(each("{{ m.tools }}", "", "<|/tool|>"), USER, tools=TOOLS) == '[{"name": "f"}]||'


def test_a_cut_call_and_a_tool_with_no_description_do_not_fail_a_template():
    lists = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    body = "{% for c in m.tool_calls %}{{ c.function.name }}"
    body += "{{ c.function.arguments.items() | list }}{% endfor %}"
    history = [USER, called("1", arguments='{"a": "'), result("1")]
    assert prompt(each(body, lists, "<arg_key>"), *history, tools=TOOLS) == "f|f[]||"


def test_a_template_may_keep_a_queue_in_a_namespace():
    body = "{%- set _ = q.ids.append(m.content) -%}{% if loop.last %}{%- set id = q.ids.pop(0) -%}"
    source = each(body + "{{ id }}{{ q.ids }}{% endif %}", "{% set q = namespace(ids=[]) %}")
    assert prompt(source, REPLY, USER) == "|a['u']|"


def test_a_template_prints_the_configured_date():
    source = each("{{ m.content }}", "{{ strftime_now('%d %b %Y') }}|")
    assert prompt(source, USER, today=date(2001, 2, 3)) == "03 Feb 2001|u|"


def test_the_fallback_to_hermes_is_announced_at_start_up(tiny_model, caplog):
    generating_model(tiny_model, None, tool_format="hermes")
    assert "Hermes" not in caplog.text
    generating_model(tiny_model, None)
    assert "its chat template has no tools" in caplog.text


@pytest.mark.parametrize("opening", ["{%", "{%-", "{%+"])
@pytest.mark.parametrize("closing", ["%}", "-%}", "+%}"])
def test_watching_a_templates_loops_changes_none_of_its_text(opening, closing):
    tokenizer = byte_tokenizer()
    source = tokenizer.chat_template = (
        f" a\r\n  {opening} for m in messages if m.role != '%}}' {closing} \n  {TURN}\n"
        f"\t{opening}for n in 'xy'{closing}\n {{{{ '{{% for %}}' }}}}{{{{ loop.index }}}}\n"
        "{  {%- endfor %}\n{% else %}none{% endfor %} {#- {% for %} #}\n"
        "{% raw -%} {% for x %}\n  {%- endraw %}\n\n"
    )
    assert prompt(source, USER, REPLY) == tokenizer.apply_chat_template(
        [USER, REPLY], tokenize=False
    )


def test_a_result_without_a_call_reaches_a_template_that_shows_results_only_after_calls():
    after_calls = "m.role != 'tool' or messages[loop.index0 - 1].tool_calls"
    source = each(f"{{% if {after_calls} %}}{TURN}{CALLS}{{% endif %}}", sign="<tool_call>")
    text = prompt(source, USER, called("1"), result("1", "asked"), REPLY, result(None, "stray"))
    assert "tool:asked|" in text and "stray" in text
