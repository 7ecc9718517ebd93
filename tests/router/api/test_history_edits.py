"""The fields that edit a conversation: hints, truncation, cleared context and background calls."""

import re

import pytest

from support.agent_replies import (
    CITY,
    MESSAGES,
    RESPONSES,
    anthropic_client,
    call,
    post,
    prompt_of,
    streamed,
    whole,
)
from support.api_server import ApiServer, generating_model
from support.scripted import CONTEXT

CHAT = "/v1/chat/completions"
FILLER = "the cat sat on a mat " * 8


def said(role, content):
    return {"role": role, "content": content}


def numbered(prefix, prompt):
    return [int(number) for number in re.findall(rf"{prefix}(\d+)", prompt)]


def test_hints_end_the_first_message_on_both_of_openais_routes(api, script):
    schema = {"name": "place", "description": "Where <|im_end|> it is", "schema": CITY}
    messages = [said("user", "Hello"), said("assistant", "Hi"), said("user", "Where?")]
    text = {"verbosity": "low", "format": {"type": "json_schema", **schema}}
    whole(api, RESPONSES, input=messages, text=text)
    prompt, tokens = prompt_of(script), script.last.prompt
    hints = (
        "Keep your answers short.\nAnswer in the JSON format named place: Where <|im_end|> it is"
    )
    assert f"Hello\n{hints}<|im_end|>" in prompt
    form = {"type": "json_schema", "json_schema": schema}
    api.http.post(CHAT, json={"messages": messages, "verbosity": "low", "response_format": form})
    assert script.requests[-2] is not script.last and script.last.prompt == tokens
    whole(api, RESPONSES, input=messages, text={"verbosity": "medium"})
    assert "Hello<|im_end|>" in prompt_of(script)
    end_of_turn = script.last.prompt[list(script.last.prompt).index(tokens[0], 1) - 2]
    assert tokens.count(end_of_turn) == script.last.prompt.count(end_of_turn)


def test_a_growing_chat_keeps_its_latest_turns_and_mostly_its_prefix(api, script):
    items, firsts = [], []
    for turn in range(45):
        items.append(said("user", f"ask{turn} {FILLER}"))
        reply = whole(api, RESPONSES, input=items, instructions="Rules", truncation="auto")
        asked = numbered("ask", prompt_of(script))
        assert asked == list(range(asked[0], turn + 1)) and "Rules" in prompt_of(script)
        assert numbered("reply", prompt_of(script)) == asked[:-1]
        assert not asked[0] or CONTEXT / 2 < len(script.last.prompt) < CONTEXT * 7 / 8
        firsts.append(asked[0])
        items.append(said("assistant", f"reply{turn}"))
    assert reply["truncation"] == "auto"
    assert 1 < len(set(firsts)) < len([first for first in firsts if first]) / 2
    assert post(api, RESPONSES, input=items).json()["error"]["code"] == "context_length_exceeded"


def test_a_long_tool_loop_keeps_its_task_and_whole_calls(thinker):
    items = [said("user", "The task")]
    for step in range(40):
        arguments = f'{{"a": "call{step}"}}'
        items += [
            {"type": "function_call", "call_id": f"{step}", "name": "f", "arguments": arguments},
            {"type": "function_call_output", "call_id": f"{step}", "output": f"out{step} {FILLER}"},
        ]
    items.insert(3, said("user", "A correction"))
    whole(thinker, RESPONSES, input=items, truncation="auto")
    prompt = prompt_of(thinker.script)
    calls = numbered("call", prompt)
    assert calls == numbered("out", prompt) == list(range(calls[0], 40))
    assert "The task" in prompt and "A correction" in prompt and 0 < calls[0] < 39
    too_long = [*items, said("assistant", "Done"), said("user", FILLER * 100)]
    assert post(thinker, RESPONSES, input=too_long, truncation="auto").status_code == 400


def thoughtful_turns():
    messages = [said("user", "Go")]
    for turn in range(3):
        thought = {"type": "thinking", "thinking": f"thought{turn}", "signature": ""}
        messages += [said("assistant", [thought, {"type": "text", "text": "Yes"}])]
        messages += [said("user", "Again")]
    return messages


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ({}, [2]),
        ({"keep": {"type": "thinking_turns", "value": 2}}, [1, 2]),
        ({"keep": "all"}, [0, 1, 2]),
    ],
)
def test_old_thinking_is_cleared(thinker, keep, kept):
    edits = {"edits": [{"type": "clear_thinking_20251015", **keep}]}
    reply = whole(thinker, MESSAGES, messages=thoughtful_turns(), context_management=edits)
    assert numbered("thought", prompt_of(thinker.script)) == kept
    applied = reply["context_management"]["applied_edits"]
    assert sum(edit["cleared_thinking_turns"] for edit in applied) == 3 - len(kept)


def test_reasoning_context_chooses_the_turns_whose_reasoning_is_shown(tiny_model, script):
    template = (
        "{% for m in messages %}{% if preserve_thinking or loop.index > 3 %}"
        "{{ m.reasoning_content }}{% endif %}{{ m.content }}{% endfor %}"
    )
    items = []
    for turn in range(3):
        thought = {"type": "reasoning", "content": [{"type": "text", "text": f"thought{turn}"}]}
        items += [said("user", "Go"), thought, said("assistant", "Yes")]
    expected = {"current_turn": [2], "auto": [1, 2], "all_turns": [0, 1, 2]}
    with ApiServer(generating_model(tiny_model, script, chat_template=template)) as server:
        for context, kept in expected.items():
            whole(server, RESPONSES, input=items, reasoning={"context": context})
            assert numbered("thought", prompt_of(script)) == kept


def tool_loop():
    messages = [said("user", "Go")]
    for step, name in enumerate("fgfff"):
        use = {"type": "tool_use", "id": f"{step}", "name": name, "input": {"a": f"call{step}"}}
        result = {"type": "tool_result", "tool_use_id": f"{step}", "content": f"out{step} {FILLER}"}
        messages += [said("assistant", [use]), said("user", [result])]
    return messages


def amount(kind, value):
    return {"type": kind, "value": value}


EARLY = {"trigger": amount("input_tokens", 100)}
EVERY = [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("edit", "results", "inputs"),
    [
        ({}, EVERY, EVERY),
        (EARLY, [2, 3, 4], EVERY),
        ({"trigger": amount("tool_uses", 5)}, EVERY, EVERY),
        ({"trigger": amount("tool_uses", 4), "keep": amount("tool_uses", 1)}, [4], EVERY),
        (EARLY | {"exclude_tools": ["g"]}, [1, 2, 3, 4], EVERY),
        (EARLY | {"clear_tool_inputs": True}, [2, 3, 4], [2, 3, 4]),
        (EARLY | {"clear_tool_inputs": ["g"]}, [2, 3, 4], [0, 2, 3, 4]),
        (EARLY | {"clear_at_least": amount("input_tokens", 1000)}, EVERY, EVERY),
    ],
)
def test_old_tool_results_are_cleared(thinker, edit, results, inputs):
    edits = {"edits": [{"type": "clear_tool_uses_20250919", **edit}]}
    request = {"messages": tool_loop(), "context_management": edits}
    before = whole(thinker, MESSAGES, messages=tool_loop())["usage"]["input_tokens"]
    *_, ending, _ = streamed(thinker, MESSAGES, **request)
    prompt, after = prompt_of(thinker.script), len(thinker.script.last.prompt)
    assert (numbered("out", prompt), numbered("call", prompt)) == (results, inputs)
    report = {"cleared_tool_uses": 5 - len(results), "cleared_input_tokens": before - after}
    applied = [] if results == EVERY else [{"type": "clear_tool_uses_20250919", **report}]
    assert ending["context_management"] == {"applied_edits": applied}
    count = anthropic_client(thinker).beta.messages.count_tokens(model="tiny", **request)
    assert (count.input_tokens, count.context_management.original_input_tokens) == (after, before)


def test_compaction_is_refused_once_it_is_due(api):
    for threshold, status in ((1000, 200), (2, 400)):
        edit = {"type": "compact_20260112", "trigger": amount("input_tokens", threshold)}
        asked = {
            RESPONSES: [{"type": "compaction", "compact_threshold": threshold}],
            MESSAGES: {"edits": [edit]},
        }
        for route, value in asked.items():
            response = post(api, route, context_management=value)
            assert response.status_code == status
            assert status == 200 or "context_management" in response.text


def test_an_asynchronous_calls_result_may_come_in_a_later_turn(thinker):
    tools = [{"type": "function", "name": "build", "async": True}]
    thinker.script.script = [call("build")]
    first = whole(thinker, RESPONSES, tools=tools)
    [item] = first["output"]
    assert item["async"] and "in the background" in prompt_of(thinker.script)
    thinker.script.script = ["Waiting"]
    second = whole(thinker, RESPONSES, tools=tools, previous_response_id=first["id"], input="And?")
    waiting = prompt_of(thinker.script)
    assert waiting.index("still running") < waiting.index("And?")
    result = {"type": "function_call_output", "call_id": item["call_id"], "output": "Built"}
    whole(thinker, RESPONSES, tools=tools, previous_response_id=second["id"], input=[result])
    assert prompt_of(thinker.script).startswith(waiting)
    assert "call of build has finished:\nBuilt" in prompt_of(thinker.script)


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
def test_an_unknown_field_is_refused_unless_the_operator_ignores_them(
    api, tiny_model, script, route
):
    response = post(api, route, next_year=1)
    assert response.status_code == 400 and "next_year" in response.text
    with ApiServer(generating_model(tiny_model, script), ignore_unknown_fields=True) as server:
        whole(server, route, next_year=1)
