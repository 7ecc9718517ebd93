import json

import openai
import pytest
from pydantic import BaseModel

from support.agent_replies import (
    CITY,
    RESPONSES,
    call,
    parsed,
    pieces,
    post,
    prompt_of,
    streamed,
    whole,
)
from support.replies import refusal
from support.scripted import CONTEXT

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PATCH = {"type": "custom", "name": "patch", "description": "Edits a file."}
MAPS = {"type": "namespace", "name": "mcp__maps", "description": "Maps.", "tools": [WEATHER, PATCH]}
TEXT = '*** Add "a\\b"\n+é 🌍\n'


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def test_the_sdks_stream_helper_completes_a_tool_loop(thinker):
    history, script = [{"role": "user", "content": "Rain in Oslo?"}], thinker.script
    script.script = pieces(f"<think>\nLook.\n</think>\n\nWait.\n{call('weather', city='Oslo')}")
    with thinker.client.responses.stream(model="tiny", input=history, tools=[WEATHER]) as stream:
        thought, said, made = output = stream.get_final_response().output
    assert (thought.content[0].text, said.content[0].text) == ("Look.", "Wait.")
    assert (made.name, json.loads(made.arguments)) == ("weather", {"city": "Oslo"})

    first, script.script = prompt_of(script), pieces("It rains.")
    history += [*output, {"type": "function_call_output", "call_id": made.call_id, "output": "wet"}]
    with thinker.client.responses.stream(model="tiny", input=history, tools=[WEATHER]) as stream:
        assert stream.get_final_response().output_text == "It rains."
    added = prompt_of(script).removeprefix(first)
    assert added.startswith(f"<think>\nLook.\n</think>\n\nWait.\n{call('weather', city='Oslo')}")
    assert "wet" in added


def test_events_come_in_order_and_add_up_to_the_whole_response(thinker):
    calls = f"{call('weather', city='Oslo')}\n{call('patch', input=TEXT)}"
    thinker.script.script = pieces(f"<think>Hm, so.</think>Let me see.{calls}")
    events = streamed(thinker, RESPONSES, tools=[WEATHER, PATCH])
    kinds = [event["type"].removeprefix("response.") for event in events]
    stages = [kind for kind, before in zip(kinds, ["", *kinds], strict=False) if kind != before]
    expected = ["created", "in_progress"]
    for name in "reasoning_text", "output_text":
        inner = ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]
        expected += ["output_item.added", *inner, "output_item.done"]
    for name in "function_call_arguments", "custom_tool_call_input":
        expected += ["output_item.added", f"{name}.delta", f"{name}.done", "output_item.done"]
    assert stages == [*expected, "completed"]

    output = events[-1]["response"]["output"]
    assert output == [e["item"] for e in events if e["type"] == "response.output_item.done"]
    assert without_ids(output) == without_ids(
        whole(thinker, RESPONSES, tools=[WEATHER, PATCH])["output"]
    )
    texts = ["Hm, so.", "Let me see.", '{"city": "Oslo"}', TEXT]
    for index, (item, text) in enumerate(zip(output, texts, strict=True)):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        assert "".join(event.get("delta", "") for event in own) == text
    assert len({item["id"] for item in output}) == 4


def test_a_namespaced_call_comes_back_with_its_namespace_apart(api, script):
    script.script = [call("mcp__maps__weather", city="Oslo"), call("mcp__maps__patch", input="x")]
    tools = [{"type": "web_search"}, WEATHER, MAPS]
    output = whole(api, RESPONSES, tools=tools)["output"]
    assert [(item["type"], item["namespace"], item["name"]) for item in output] == [
        ("function_call", "mcp__maps", "weather"),
        ("custom_tool_call", "mcp__maps", "patch"),
    ]
    assert "web_search" not in prompt_of(script) and prompt_of(script).count("Maps.") == 1
    results = [
        {"type": f"{i['type']}_output", "call_id": i["call_id"], "output": ""} for i in output
    ]
    written = "\n".join(script.script)
    whole(api, RESPONSES, tools=tools, input=[{"role": "user", "content": "?"}, *output, *results])
    assert written in prompt_of(script)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "custom", "name": "patch"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "custom", "name": "patch"}],
        },
    ],
)
def test_a_chosen_tool_is_the_only_one_in_the_grammar(api, script, choice):
    whole(api, RESPONSES, tools=[MAPS], tool_choice=choice)
    assert "mcp__maps__patch" in script.last.grammar and "weather" not in script.last.grammar


def test_a_custom_call_that_is_cut_short_is_never_done(api, script):
    script.script, script.finish = pieces(call("patch", input="half a patch")[:-22]), "length"
    events = streamed(api, RESPONSES, tools=[PATCH])
    assert not any(event["type"].endswith(".done") for event in events)
    assert events[-1]["type"] == "response.incomplete"
    assert events[-1]["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert {item["status"] for item in events[-1]["response"]["output"]} <= {"incomplete"}


def test_a_schema_is_enforced_on_a_real_engine(live):
    class Verdict(BaseModel):
        guilty: bool

    reply = live.client.responses.parse(model="tiny", input="Well?", text_format=Verdict)
    assert isinstance(reply.output_parsed, Verdict)


def test_only_the_effort_switches_thinking(thinker):
    whole(
        thinker, RESPONSES, reasoning={"summary": "auto"}, include=["reasoning.encrypted_content"]
    )
    assert prompt_of(thinker.script).endswith("assistant\n")
    whole(thinker, RESPONSES, reasoning={"effort": "none"})
    assert prompt_of(thinker.script).endswith("</think>\n\n")


def test_what_clients_add_is_passed_over_and_the_cache_key_is_no_salt(api, script):
    whole(api, RESPONSES)
    plain = script.last
    items = [
        {"type": "web_search_call", "id": "ws_1"},
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {
            "type": "message",
            "role": "user",
            "phase": 1,
            "content": [{"type": "input_text", "text": "Hello"}],
        },
    ]
    extras = {"prompt_cache_key": "k", "client_metadata": {}, "store": True}
    whole(api, RESPONSES, input=items, stream_options={"new": 1}, **extras)
    assert (script.last.prompt, script.last.salt) == (plain.prompt, plain.salt)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "Send the whole history"),
        ({"conversation": {"id": "c"}}, "conversation", "use previous_response_id"),
        ({"input": [{"type": "next_years_item"}]}, "input[0]", "'next_years_item'"),
        ({"tools": [{"type": "computer"}]}, "tools[0]", "'computer'"),
        ({"max_completion_tokens": 5}, "max_completion_tokens", "Did you mean max_output_tokens"),
        ({"input": []}, "input", "at least one"),
        (
            {"input": [{"type": "function_call", "name": "f", "arguments": ""}]},
            "input[0].call_id",
            "required",
        ),
        ({"input": [{"role": "robot", "content": ""}]}, "input[0].role", "'robot'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0]",
            "'input_file'",
        ),
        (
            {
                "input": [
                    {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
                ]
            },
            "input[0].content[0]",
            "input[0].content[0] is an image",
        ),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name", "'a b'"),
        (
            {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "x"}},
            "tool_choice",
            "'x'",
        ),
        (
            {
                "text": {
                    "format": {"type": "json_schema", "strict": True, "schema": {"type": "egg"}}
                }
            },
            "text.format",
            "text.format",
        ),
        ({"max_output_tokens": 0}, "max_output_tokens", "is 0"),
    ],
)
def test_a_refusal_names_the_clients_own_field(api, fields, param, words):
    error = refusal(post(api, RESPONSES, stream=True, **fields))
    assert error.param == param and words in error.message


def test_an_overflow_is_a_400_except_in_a_stream_to_codex(api):
    with pytest.raises(openai.BadRequestError) as refused:
        api.client.responses.create(model="tiny", input="7" * CONTEXT, stream=True)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "input")
    response = post(api, RESPONSES, {"originator": "codex_exec"}, input="7" * CONTEXT, stream=True)
    created, failed = parsed(response.text)
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
