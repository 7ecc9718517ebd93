import re

import anthropic
import pytest
from anthropic.types import ErrorResponse
from pydantic import BaseModel

from prefixserve.workers.common.protocol.errors import Overloaded, Unavailable
from support.agent_replies import (
    CITY,
    MESSAGES,
    anthropic_client,
    call,
    pieces,
    post,
    prompt_of,
    streamed,
    whole,
)
from support.api_server import ApiServer, generating_model
from support.scripted import CONTEXT

WEATHER = {"name": "weather", "input_schema": CITY}
ASKED = {"model": "tiny", "max_tokens": 100}
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def user(content):
    return {"role": "user", "content": content}


def text(words, **extras):
    return {"type": "text", "text": words, **extras}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    ErrorResponse.model_validate(response.json(), strict=True)
    return response.json()["error"]


def test_the_sdks_stream_helper_completes_a_tool_loop(thinker):
    client, history, script = anthropic_client(thinker), [user("Rain in Oslo?")], thinker.script
    written = f"<think>\nLook.\n</think>\n\nWait.\n{call('weather', city='Oslo')}"
    script.script = pieces(written)
    with client.messages.stream(messages=history, tools=[WEATHER], **ASKED) as stream:
        reply = stream.get_final_message()
    thought, said, made = reply.content
    assert (thought.thinking, said.text, reply.stop_reason) == ("Look.", "Wait.", "tool_use")
    assert thought.signature and (made.name, made.input) == ("weather", {"city": "Oslo"})

    first, script.script = prompt_of(script), pieces("It rains.")
    result = {"type": "tool_result", "tool_use_id": made.id, "content": "wet"}
    history += [{"role": "assistant", "content": reply.content}, user([result])]
    with client.messages.stream(messages=history, tools=[WEATHER], **ASKED) as stream:
        assert stream.get_final_text() == "It rains."
        assert stream.get_final_message().stop_reason == "end_turn"
    assert prompt_of(script).startswith(first + written) and "wet" in prompt_of(script)


def test_events_come_in_order_and_add_up_to_the_whole_message(thinker):
    thinker.script.script = pieces(f"<think>Hm, so.</think>Let me see.{call('weather', city='Å')}")
    events = streamed(thinker, MESSAGES, tools=[WEATHER])
    kinds = [(e.get("delta", {}).get("type") or e["type"], e.get("index")) for e in events]
    expected = [("message_start", None)]
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]]
    for index, own in enumerate(deltas):
        expected += [(kind, index) for kind in ("content_block_start", *own, "content_block_stop")]
    assert list(dict.fromkeys(kinds)) == [
        *expected,
        ("message_delta", None),
        ("message_stop", None),
    ]
    reply = whole(thinker, MESSAGES, tools=[WEATHER])
    thought, said, made = reply["content"]
    assert (thought["thinking"], said["text"], made["input"]) == (
        "Hm, so.",
        "Let me see.",
        {"city": "Å"},
    )
    assert events[-2]["usage"]["output_tokens"] == reply["usage"]["output_tokens"]


def test_a_call_that_is_cut_short_still_has_an_object_for_input(api, script):
    script.script, script.finish = [call("weather", days=3, city="Oslo")[:-18]], "length"
    reply = whole(api, MESSAGES, tools=[WEATHER])
    assert reply["stop_reason"] == "max_tokens"
    assert all(block["input"] == {"days": 3} for block in reply["content"])


def test_claude_codes_billing_block_and_cache_marks_stay_out_of_the_prompt(api, script):
    whole(api, MESSAGES, system="Be brief.", tools=[WEATHER])
    plain, mark = script.last.prompt, {"cache_control": {"type": "ephemeral"}}
    whole(
        api,
        MESSAGES,
        system=[text("x-anthropic-billing-header: cch=1f;"), text("Be brief.", **mark)],
        messages=[user([text("Hello", **mark)])],
        tools=[WEATHER | mark | {"defer_loading": True}, {"type": "web_search_20250305"}],
        context_management={"edits": []},
        metadata={"user_id": "u"},
        **mark,
    )
    assert script.last.prompt == plain


def test_a_late_system_message_leaves_the_prefix_alone(api, script):
    whole(api, MESSAGES, system="Be brief.")
    first, said = prompt_of(script), {"role": "assistant", "content": "Hi"}
    later = [user("Hello"), said, user("And?"), {"role": "system", "content": "It is late."}]
    whole(api, MESSAGES, system="Be brief.", messages=later)
    assert prompt_of(script).startswith(first) and "It is late." in prompt_of(script)


def test_a_final_assistant_message_is_continued(api, script):
    whole(
        api, MESSAGES, messages=[user("Hello"), {"role": "assistant", "content": [text("It is")]}]
    )
    assert prompt_of(script).endswith("assistant\nIt is")


def test_a_tools_image_that_the_model_cannot_see_does_not_end_the_conversation(api, script):
    made = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("Map:"), PNG]}
    hidden = {"type": "redacted_thinking", "data": "x"}
    history = [user("?"), {"role": "assistant", "content": [hidden, made]}, user([result])]
    whole(api, MESSAGES, messages=history)
    assert "Map:\n[The tool's image is left out" in prompt_of(script)
    error = error_of(post(api, MESSAGES, system="x", messages=[user([text("See"), PNG])]))
    assert error["message"].startswith("messages[0].content[1] is an image")


@pytest.mark.parametrize(("kind", "thinks"), [("disabled", False), ("adaptive", True)])
def test_thinking_is_switched_by_its_type(thinker, kind, thinks):
    whole(thinker, MESSAGES, thinking={"type": kind}, output_config={"effort": "high"})
    assert prompt_of(thinker.script).endswith("</think>\n\n") != thinks


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_demanded_call_is_enforced(api, script, choice):
    whole(api, MESSAGES, tools=[WEATHER], tool_choice=choice)
    assert "weather" in script.last.grammar


def test_max_tokens_shrinks_to_the_context_and_to_the_bound(api, script, tiny_model):
    whole(api, MESSAGES, max_tokens=32000)
    assert script.last.stops.max_tokens == CONTEXT - len(script.last.prompt)
    bounded = generating_model(
        tiny_model, script, bounds={"max_tokens": 50}, defaults={"max_tokens": 9}
    )
    with ApiServer(bounded) as server:
        for asked, given in (32000, 50), (20, 20):
            whole(server, MESSAGES, max_tokens=asked)
            assert script.last.stops.max_tokens == given


def test_count_tokens_gives_the_prompts_length_even_beyond_the_context(api, script):
    client = anthropic_client(api)
    asked = {"model": "tiny", "system": "Be brief.", "messages": [user("Hi")], "tools": [WEATHER]}
    for choice in "auto", "none":
        asked["tool_choice"] = {"type": choice}
        client.messages.create(max_tokens=5, **asked)
        assert client.beta.messages.count_tokens(**asked).input_tokens == len(script.last.prompt)
    long = {"model": "tiny", "messages": [user("7" * CONTEXT)]}
    count = client.messages.count_tokens(**long).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refused:
        client.messages.create(max_tokens=5, stream=True, **long)
    assert f"prompt is too long: {count} tokens > {CONTEXT} maximum" in refused.value.message


def test_the_stop_sequence_that_ended_an_answer_is_named(live):
    letters = {"logit_bias": dict.fromkeys(map(str, range(67, 93)), 100), "seed": 1}
    full = whole(live, MESSAGES, max_tokens=20, **letters)
    [said] = [block["text"] for block in full["content"]]
    assert (full["stop_reason"], full["stop_sequence"]) == ("max_tokens", None)
    reply = whole(live, MESSAGES, stop_sequences=["never", said[9:12]], **letters)
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", said[9:12])
    assert reply["content"] == [text(said[:9])]
    ended = whole(live, MESSAGES, stop_sequences=["end"], logit_bias={"2": 100})
    assert (ended["stop_reason"], ended["stop_sequence"]) == ("end_turn", None)


def test_a_schema_is_enforced_on_a_real_engine(live):
    class Verdict(BaseModel):
        guilty: bool

    client = anthropic_client(live)
    reply = client.messages.parse(messages=[user("Well?")], output_format=Verdict, **ASKED)
    assert isinstance(reply.parsed_output, Verdict)


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens is required"),
        ({"model": "claude"}, 404, "not_found_error", "served: tiny"),
        (
            {"tools": [{"name": "f"}]},
            400,
            "invalid_request_error",
            r"tools\[0\].input_schema is req",
        ),
        ({"stop_sequences": ["a"] * 300}, 400, "invalid_request_error", "^stop_sequences has 300"),
        ({"messages": [user([{"type": "audio"}])]}, 400, "invalid_request_error", "'audio'"),
        (
            {"messages": [user([{"type": ["text"]}])]},
            400,
            "invalid_request_error",
            r"\[0\].type is",
        ),
        ({"messages": [user([])]}, 400, "invalid_request_error", "no content"),
    ],
)
def test_a_refusal_has_anthropics_shape(api, fields, status, kind, words):
    error = error_of(post(api, MESSAGES, **fields), status)
    assert error["type"] == kind and re.search(words, error["message"])


def test_so_has_every_other_failure_of_these_routes(api, script):
    assert error_of(api.http.post(MESSAGES, content="{"))["type"] == "invalid_request_error"
    assert error_of(api.http.post(f"{MESSAGES}/batches"), 404)["type"] == "not_found_error"
    for script.refusal, status, kind in [
        (Overloaded("full"), 429, "rate_limit_error"),
        (Unavailable("none"), 503, "overloaded_error"),
    ]:
        response = post(api, MESSAGES, stream=True)
        assert error_of(response, status)["type"] == kind and response.headers["retry-after"]


def test_a_key_may_come_in_either_header(tiny_model, script, monkeypatch):
    monkeypatch.setenv("PREFIXSERVE_API_KEYS", "ann,bob")
    with ApiServer(generating_model(tiny_model, script)) as server:
        for headers in [
            {"x-api-key": "ann"},
            {"authorization": "Bearer ann"},
            {"authorization": "Bearer placeholder", "x-api-key": "ann"},
            {"x-api-key": "bob"},
        ]:
            whole(server, MESSAGES, headers=headers)
        *anns, bobs = [request.salt for request in script.requests]
        assert len(set(anns)) == 1 and bobs not in anns
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic_client(server, api_key="eve").messages.create(messages=[user("?")], **ASKED)
        assert server.http.get("/workers", headers={"x-api-key": "ann"}).status_code == 403
