"""The tools that clients run, deferred tools, tools' attachments, and what replies add."""

import asyncio
import json

import pytest

from prefixserve.router.api.agents.logprobs import TextTokens
from prefixserve.router.frontend.conversation import Conversation, text_of
from prefixserve.router.frontend.editing.attachments import read_images
from prefixserve.router.frontend.events import Choice
from prefixserve.workers.common.protocol.errors import InvalidRequest
from support.agent_replies import (
    CITY,
    MESSAGES,
    RESPONSES,
    call,
    parsed,
    pieces,
    post,
    prompt_of,
    streamed,
    whole,
)

CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "Go."}
LOGPROBS = ["message.output_text.logprobs"]
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(67, 93)), 100), "seed": 1}
FAILED = [{"stdout": "", "stderr": "no", "outcome": {"type": "exit", "exit_code": 3}}]


@pytest.mark.parametrize(
    ("name", "arguments", "result", "shown"),
    [
        ("shell", {"commands": ["ls"]}, {"output": FAILED}, "no\nExit code: 3"),
        ("local_shell", {"command": ["ls"]}, {"output": "a.txt"}, "a.txt"),
        (
            "apply_patch",
            {"type": "create_file", "path": "a", "diff": "+x"},
            {"status": "failed", "output": "It exists."},
            "The patch failed.\nIt exists.",
        ),
    ],
)
def test_a_built_in_tool_is_called_by_its_own_item(thinker, name, arguments, result, shown):
    written, tools = call(name, **arguments), [{"type": name}]
    thinker.script.script = pieces(written)
    events = streamed(thinker, RESPONSES, input=[USER], tools=tools)
    [made] = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert made["type"] == f"{name}_call"
    assert arguments.items() <= (made.get("action") or made["operation"]).items()
    first = prompt_of(thinker.script)
    answer = {"type": f"{name}_call_output", "call_id": made["call_id"]} | result
    whole(thinker, RESPONSES, input=[USER, made, answer], tools=tools)
    assert prompt_of(thinker.script).startswith(first + written)
    assert shown in prompt_of(thinker.script)


def test_a_patch_that_is_cut_short_is_no_patch(api, script):
    written = call("apply_patch", type="create_file", path="a", diff="+half of it")
    script.script, script.finish = pieces(written[:-20]), "length"
    events = streamed(api, RESPONSES, tools=[{"type": "apply_patch"}])
    assert "apply_patch_call" not in json.dumps(events)
    assert not any(event["type"].endswith(".done") for event in events)


def test_a_search_loads_deferred_tools(api, script):
    weather = {"type": "function", "name": "weather", "parameters": CITY, "defer_loading": True}
    tools = [weather, {"type": "tool_search", "execution": "client"}]
    script.script = [call("tool_search", query="rain")]
    [search] = whole(api, RESPONSES, tools=tools)["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "rain"})
    assert "weather" not in prompt_of(script)
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [weather]}
    script.script = [call("weather", city="Oslo")]
    [made] = whole(api, RESPONSES, tools=tools, input=[USER, search, found, found])["output"]
    assert made["name"] == "weather" and prompt_of(script).count('"required": ["city"]') == 1
    whole(api, RESPONSES, tools=[weather, {"type": "tool_search"}])  # nothing could load it
    assert "weather" in prompt_of(script)


def test_a_reference_loads_a_deferred_tool_on_messages(api, script):
    weather = {"name": "weather", "input_schema": CITY, "defer_loading": True}
    tools = [{"type": "bash_20250124", "name": "bash"}, weather]
    whole(api, MESSAGES, tools=tools)
    assert "restart" in prompt_of(script) and "city" not in prompt_of(script)
    reference = {"type": "tool_reference", "tool_name": "weather"}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [reference]}
    whole(api, MESSAGES, tools=tools, messages=[{"role": "user", "content": [result]}])
    assert "city" in prompt_of(script)


def test_a_subagent_reads_its_task_and_an_output_needs_no_call(api, script):
    payload = {"type": "encrypted_content", "encrypted_content": "Count the bees."}
    task = {"type": "agent_message", "author": "/a", "recipient": "/a/b", "content": [payload]}
    report = {"type": "function_call_output", "name": "timer", "output": "Ten minutes."}
    whole(api, RESPONSES, input=[task, {"role": "assistant", "content": "Yes."}, report])
    assert "from /a to /a/b:\nCount the bees." in prompt_of(script)
    assert "The tool timer reports:\nTen minutes." in prompt_of(script)


def test_an_unfinished_answer_is_continued_and_then_joins_its_rest(api, script):
    script.script, script.finish = ["It is ra"], "length"
    cut = whole(api, RESPONSES)
    script.script, script.finish = ["ining."], "stop"
    rest = whole(api, RESPONSES, input=[], previous_response_id=cut["id"])
    assert prompt_of(script).endswith("assistant\nIt is ra")
    whole(api, RESPONSES, previous_response_id=rest["id"])
    assert "It is raining." in prompt_of(script)


@pytest.mark.parametrize("role", ["tool", "user"])
def test_what_a_tool_attaches_to_a_chat_becomes_a_note(api, script, role):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    made = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look"}}]}
    result = {"role": "tool", "tool_call_id": "c", "content": "Taken."}
    for kind, part in ("image", image), ("file", {"type": "file", "file": {"file_id": "f"}}):
        attached = {"role": role, "content": [part]}
        api.http.post(CHAT, json={"messages": [USER, made, result, attached]}).raise_for_status()
        assert f"[The tool's {kind} is left out" in prompt_of(script)
        refused = api.http.post(CHAT, json={"messages": [attached | {"role": "user"}]})
        assert refused.status_code == 400 and "messages[0].content[0]" in refused.text


def test_a_vision_model_gets_the_newest_of_the_tools_images_that_can_be_read():
    urls = ["user's", "old", "good", "damaged", "new"]
    messages = [
        {"role": "tool" if index else "user", "content": [{"type": "image_url", "image_url": url}]}
        for index, url in enumerate(urls)
    ]

    async def read(images):
        for field, image in images.items():
            if image.url == "damaged":
                raise InvalidRequest("It is damaged.", field)
        return [image.url for image in images.values()]

    conversation = Conversation(messages=messages)
    files = asyncio.run(read_images(conversation, read, 4, takes=lambda file: file == "good"))
    assert files == ["user's", "good"]
    noted = ["left out" in text_of(message.content) for message in conversation.messages]
    assert noted == [False, True, False, True, True]


def test_a_summary_comes_when_it_is_asked_for(thinker):
    thinker.script.script = pieces("<think>Hm, so.</think>Yes.")
    assert whole(thinker, RESPONSES)["output"][0]["summary"] == []
    events = streamed(thinker, RESPONSES, reasoning={"summary": "auto"})
    deltas = [e["delta"] for e in events if e["type"] == "response.reasoning_summary_text.delta"]
    [summary] = events[-1]["response"]["output"][0]["summary"]
    assert "".join(deltas) == summary["text"] == "Hm, so."


def test_omitted_thinking_is_not_shown_and_still_returns_to_the_model(thinker):
    thinker.script.script = pieces("<think>Hm, so.</think>Yes.")
    asked = {"thinking": {"type": "adaptive", "display": "omitted"}}
    assert "thinking_delta" not in json.dumps(streamed(thinker, MESSAGES, **asked))
    content = whole(thinker, MESSAGES, **asked)["content"]
    assert content[0]["thinking"] == ""
    whole(thinker, MESSAGES, messages=[USER, {"role": "assistant", "content": content}, USER])
    assert "Hm, so." in prompt_of(thinker.script)


def test_warming_computes_the_prompt_and_answers_nothing(live):
    system = "Bees make honey. " * 9
    reply = whole(live, MESSAGES, system=system, max_tokens=0)
    assert (reply["content"], reply["usage"]["output_tokens"]) == ([], 0)
    reply = whole(live, RESPONSES, instructions=system, prompt_cache_options={"prewarm": True})
    assert reply["output"] == [] and reply["usage"]["input_tokens_details"]["cached_tokens"] > 0


def test_a_response_has_the_logprobs_of_the_same_chat(live):
    asked = {"top_logprobs": 2, **LETTERS}
    chat = {"messages": [USER], "logprobs": True, "max_tokens": 6}
    expected = live.http.post(CHAT, json=chat | asked).json()["choices"][0]["logprobs"]["content"]
    asked |= {"input": [USER], "include": LOGPROBS, "max_output_tokens": 6}
    assert whole(live, RESPONSES, **asked)["output"][0]["content"][0]["logprobs"] == expected
    events = parsed(post(live, RESPONSES, stream=True, **asked).text)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry for event in deltas for entry in event["logprobs"]] == expected


def test_a_texts_tokens_exclude_reasoning_that_has_the_same_words():
    words = [b"<think>", b"t", b"\xc3\xa9", b"</think>", b"\n", b"t", b"\xc3", b"\xa9", b"<end>"]

    class Words:
        token_bytes = words.__getitem__

    tokens, ids = TextTokens(Words(), "</think>"), list(range(len(words)))
    tokens.add(Choice(0, None, [], "", ids, ids, "stop", None))
    tokens.pass_over_reasoning(2)
    assert [tokens.take(piece)[0] for piece in "té"] == [[5], [6, 7]]


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
def test_vllms_constraints_hold(live, route):
    assert "'text': 'zq1'" in repr(whole(live, route, structured_outputs={"choice": ["zq1"]}))


@pytest.mark.parametrize("stream", [False, True])
def test_stop_reason_names_the_requests_own_stop(live, stream):
    def last_choice(**fields):
        body = {"prompt": "Go.", "stream": stream, "return_token_ids": True} | LETTERS | fields
        text = live.http.post("/v1/completions", json=body).text
        return json.loads(text.split("data: ")[-2] if stream else text)["choices"][0]

    full = live.http.post("/v1/completions", json={"prompt": "Go."} | LETTERS).json()["choices"][0]
    stop = full["text"][5:8]
    assert last_choice()["stop_reason"] is None
    assert last_choice(stop=["never", stop])["stop_reason"] == stop
    assert last_choice(logit_bias={"70": 100}, stop_token_ids=[70])["stop_reason"] == 70
    eos = {"logit_bias": {"2": 100}, "stop_token_ids": [2]}
    assert last_choice(**eos)["stop_reason"] is None
    assert last_choice(ignore_eos=True, **eos)["stop_reason"] == 2
