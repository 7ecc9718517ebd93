"""What holds across chat completions, Responses and Messages."""

import asyncio
from base64 import b64encode
from dataclasses import replace
from unittest.mock import AsyncMock

import httpx
import pytest

from prefixserve.configs.api import ApiSettings
from prefixserve.router.api.agents import reply
from prefixserve.router.api.app import create_app
from prefixserve.router.dispatch import connection
from prefixserve.workers.common.protocol.errors import RequestError, Unavailable
from prefixserve.workers.common.transport import link
from support.agent_replies import CITY, MESSAGES, RESPONSES, USUAL, checked, post, streamed, whole
from support.api_server import ApiServer, FixedOperations, generating_model, wait_until
from support.fake_fleet import FakeFleet, until
from support.images import encoded, noise
from support.replies import CHAT, HELLO
from support.scripted import HANG, Scripted

both = pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
RESULTS = {"a": "wet", "b": "dry"}
CITIES = {"a": "Oslo", "b": "Å"}


def _as_chat():
    calls = [
        {
            "id": id,
            "type": "function",
            "function": {"name": "sky", "arguments": f'{{"city":"{c}"}}'},
        }
        for id, c in CITIES.items()
    ]
    function = {"name": "sky", "description": "Looks up.", "parameters": CITY}
    return {
        "tools": [{"type": "function", "function": function}],
        "messages": [
            {"role": "system", "content": "Be brief.\nBe kind."},
            {"role": "user", "content": "Rain?"},
            {
                "role": "assistant",
                "reasoning_content": "Two.",
                "content": "Wait.",
                "tool_calls": calls,
            },
            *({"role": "tool", "tool_call_id": id, "content": c} for id, c in RESULTS.items()),
            {"role": "user", "content": "So?"},
        ],
        "max_tokens": 1,
    }


def _as_response():
    return {
        "tools": [
            {
                "type": "function",
                "name": "sky",
                "description": "Looks up.",
                "parameters": CITY,
                "strict": False,
            }
        ],
        "instructions": "Be brief.\nBe kind.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
            {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": "Two."}],
            },
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Wait."}],
            },
            *(
                {
                    "type": "function_call",
                    "call_id": id,
                    "name": "sky",
                    "arguments": f'{{"city": "{c}"}}',
                }
                for id, c in CITIES.items()
            ),
            *(
                {"type": "function_call_output", "call_id": id, "output": c}
                for id, c in RESULTS.items()
            ),
            {"role": "user", "content": "So?"},
        ],
        "max_output_tokens": 1,
    }


def _as_message():
    said = [
        {"type": "thinking", "thinking": "Two.", "signature": "x"},
        {"type": "text", "text": "Wait."},
    ]
    said += [
        {"type": "tool_use", "id": id, "name": "sky", "input": {"city": c}}
        for id, c in CITIES.items()
    ]
    results = [
        {"type": "tool_result", "tool_use_id": id, "content": c} for id, c in RESULTS.items()
    ]
    return {
        "tools": [{"name": "sky", "description": "Looks up.", "input_schema": CITY}],
        "system": [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}],
        "messages": [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "content": said},
            {"role": "user", "content": [*results, {"type": "text", "text": "So?"}]},
        ],
        "max_tokens": 1,
    }


def test_one_conversation_gives_one_prompt(thinker):
    thinker.http.post(CHAT, json=_as_chat()).raise_for_status()
    whole(thinker, RESPONSES, **_as_response())
    whole(thinker, MESSAGES, **_as_message())
    first, *others = [(each.prompt, each.salt, each.grammar) for each in thinker.script.requests]
    assert others == [first, first]


def test_the_protocols_share_a_cache_and_each_counts_it_in_its_own_way(live):
    total = live.http.post(CHAT, json=_as_chat()).json()["usage"]["prompt_tokens"]
    cached = (total - 1) // 16 * 16
    usage = whole(live, RESPONSES, **_as_response())["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (
        total,
        cached,
    )
    start, *_, end, _ = streamed(live, MESSAGES, **_as_message())
    for usage in start["message"]["usage"], end["usage"]:
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (total - cached, cached)


@both
@pytest.mark.parametrize("said", [[], ["Hello"]], ids=["in prefill", "later"])
def test_a_silent_stream_is_kept_alive_and_stops_when_its_client_leaves(
    api, script, monkeypatch, route, said
):
    monkeypatch.setattr(reply, "KEEP_ALIVE_S", 0.01)
    script.script, names = [*said, HANG], []
    beat = {RESPONSES: "response.in_progress", MESSAGES: "ping"}[route]
    with api.http.stream("POST", route, json=USUAL[route] | {"stream": True}) as response:
        for line in response.iter_lines():
            names += [line.removeprefix("event: ")] * line.startswith("event: ")
            if names[-3:] == [beat] * 3:
                break
    assert names[0] in ("response.created", "message_start")
    wait_until(lambda: not script.open_streams)


@both
def test_a_failure_has_a_status_before_the_first_token_and_is_an_event_after(api, script, route):
    script.script = [Unavailable("Lost.")]
    assert post(api, route, stream=True).status_code == 503
    script.script = ["Hello", RequestError("Broken."), ""]
    last = streamed(api, route)[-1]
    assert last.get("response", last)["error"] in (
        {"code": "server_error", "message": "Broken."},
        {"type": "api_error", "message": "Broken."},
    )


@both
def test_a_failover_is_invisible(tiny_model, monkeypatch, route):
    monkeypatch.setattr(link, "HEARTBEAT_S", 0.01)
    monkeypatch.setattr(connection, "SILENT_BEATS", 1000)

    async def ask(fleet, http, losses):
        body = USUAL[route] | {"stream": True, "max_tokens": 9, "cache_salt": str(losses)}
        asking = asyncio.create_task(http.post(route, json=body))
        for _ in range(losses):
            fleet.engines[name := await fleet.holder()].step(3)
            await fleet.kill(name)
        fleet.engines[await fleet.holder()].step(9 - 3 * losses)
        events = checked(route, (await asking).text)
        deltas = [e["delta"] for e in events if e["type"].endswith(("text.delta", "block_delta"))]
        text = "".join(each if isinstance(each, str) else each["text"] for each in deltas)
        usage = events[-1]["response"]["usage"] if route == RESPONSES else events[-2]["usage"]
        return text, usage, [e["type"] for e in events if "delta" not in e]

    async def compare():
        async with FakeFleet(workers=3) as fleet:
            models = [generating_model(tiny_model, fleet.router)]
            transport = httpx.ASGITransport(create_app(ApiSettings(), models, FixedOperations()))
            async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
                calm = await ask(fleet, http, losses=0)
                assert calm[0].count("<") == calm[1]["output_tokens"] == 9
                assert await ask(fleet, http, losses=2) == calm
            assert fleet.count("failovers_total") == 2
            await until(fleet.is_idle)

    asyncio.run(compare())


def test_an_image_gives_one_request_in_a_message_and_in_a_tools_result(tiny_vision_model):
    script, data = Scripted(), b64encode(encoded(noise())).decode()
    script.vocabulary, url = 400, f"data:image/png;base64,{data}"
    chat, response, message = _as_chat(), _as_response(), _as_message()
    for turn in chat["messages"][1], chat["messages"][3]:
        turn["content"] = [{"type": "image_url", "image_url": {"url": url}}]
    response["input"][0]["content"] = [{"type": "input_image", "image_url": url}]
    response["input"][5]["output"] = response["input"][0]["content"]
    source = {"type": "base64", "media_type": "image/png", "data": data}
    for block in message["messages"][0], message["messages"][2]["content"][0]:
        block["content"] = [{"type": "image", "source": source}]
    with ApiServer(generating_model(tiny_vision_model, script)) as server:
        server.http.post(CHAT, json=chat).raise_for_status()
        whole(server, RESPONSES, **response)
        whole(server, MESSAGES, **message)
        counted = server.http.post(f"{MESSAGES}/count_tokens", json=message).json()
    first, *others = [(each.prompt, [m.digest for m in each.media]) for each in script.requests]
    assert others == [first, first] and len(set(first[1])) < len(first[1])
    assert counted == {"input_tokens": len(first[0])}


def test_each_protocol_counts_the_reasoning_tokens_and_takes_a_budget(thinker):
    script = thinker.script
    script.script = list("<think>One two</think>Three")  # a token for each character
    chat = thinker.http.post(CHAT, json={"messages": HELLO, "thinking_token_budget": 7}).json()
    response = whole(thinker, RESPONSES, thinking_token_budget=7)
    message = whole(thinker, MESSAGES, thinking={"type": "enabled", "budget_tokens": 7})
    count = chat["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert count > 0 and response["usage"]["output_tokens_details"] == {"reasoning_tokens": count}
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": count}
    first, *others = [request.thinking for request in script.requests]
    assert first and others == [first, first]


def test_a_cache_smaller_than_the_context_overflows_as_the_context_would(api, script, monkeypatch):
    worker_info = asyncio.run(script.worker_info())
    small = replace(worker_info, capacity=replace(worker_info.capacity, blocks=4))
    monkeypatch.setattr(script, "worker_info", AsyncMock(return_value=small))
    long = [{"role": "user", "content": "7" * 64}]
    assert post(api, RESPONSES, input=long).json()["error"]["code"] == "context_length_exceeded"
    assert post(api, MESSAGES, messages=long).json()["error"]["message"].endswith("> 64 maximum")
