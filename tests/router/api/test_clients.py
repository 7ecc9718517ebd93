"""Requests that real clients send, and that other servers accept."""

import json
import re
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixserve.configs.api import ApiSettings
from prefixserve.router.frontend.json_text import read_json
from support.agent_replies import MESSAGES, RESPONSES, USUAL, call, pieces, prompt_of
from support.api_server import ApiServer, generating_model
from support.replies import CHAT, COMPLETIONS, HELLO, events, joined, post, refusal, whole
from support.scripted import CONTEXT

JOT = {"type": "custom", "custom": {"name": "jot"}}
OFFER = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"


@pytest.mark.parametrize(
    "parts",
    [
        [OFFER + b'Content-Length: 15\r\n\r\n{"prompt":"Hi"}'],
        [OFFER[:50], OFFER[50:] + b"Content-Length: 15\r\n\r\n", b'{"prompt":"Hi"}'],
        [OFFER + b'Transfer-Encoding: chunked\r\n\r\nf\r\n{"prompt":"Hi"}\r\n', b"0\r\n\r\n"],
    ],
    ids=["at once", "in parts", "chunked"],
)
def test_an_offer_of_http2_loses_no_body_and_keeps_the_connection(api, script, parts):
    with socket.create_connection(("127.0.0.1", api.http.base_url.port), timeout=60) as link:
        replies = link.makefile("rb")
        for _ in range(2):
            for part in parts:
                link.sendall(part)
            head = b"".join(iter(replies.readline, b"\r\n"))
            assert head.startswith(b"HTTP/1.1 200")
            replies.read(int(re.search(rb"content-length: (\d+)", head)[1]))
        replies.close()
    assert len(script.requests) == 2 and prompt_of(script) == "Hi"


@given(st.lists(st.sampled_from(["\\\\", "\\ud83c", "\\uDF0D", "ud83c", "a", "\\n"])).map("".join))
def test_only_lone_surrogates_are_replaced(text):
    expected = re.sub("[\ud800-\udfff]", "\ufffd", json.loads(f'"{text}"'))
    assert read_json(f'"{text}"'.encode()) == expected


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_half_a_character_is_replaced_and_the_clients_id_comes_back(api, script, route):
    body = json.dumps({CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hello"}, **USUAL}[route])
    for content, status in (body.replace("Hello", "Hi\\ud83c"), 200), ("{", 400):
        response = api.http.post(route, content=content, headers={"X-Request-Id": "t-1"})
        assert (response.status_code, response.headers["x-request-id"]) == (status, "t-1")
    assert "Hi\ufffd" in prompt_of(script) and script.last.id != "t-1"


@pytest.mark.parametrize(
    "fields", [{"prompt": "7" * (CONTEXT + 1)}, {"prompt": [7] * 3000}, {"max_tokens": CONTEXT}]
)
def test_an_overflow_has_openais_code_and_words(api, fields):
    error = refusal(post(api, COMPLETIONS, **fields))
    assert error.code == "context_length_exceeded"
    assert error.message.startswith(f"This model's maximum context length is {CONTEXT} tokens.")


def test_a_page_may_delete_a_stored_response(api):
    asked = {"Origin": "http://localhost:5173", "Access-Control-Request-Method": "DELETE"}
    assert api.http.options("/v1/responses/resp_1", headers=asked).is_success


def test_pages_may_call_from_local_origins_and_from_those_that_are_listed(api, tiny_model, script):
    def allowed(server, origin):
        asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        preflight = server.http.options(
            MESSAGES, headers=asked | {"Access-Control-Request-Headers": "x-api-key"}
        )
        refused = server.http.post(CHAT, headers={"Origin": origin})
        assert preflight.is_success == ("access-control-allow-origin" in refused.headers)
        return preflight.is_success

    assert all(
        allowed(api, f"http://{host}") for host in ("localhost:5173", "127.0.0.1", "[::1]:80")
    )
    assert not any(
        allowed(api, each) for each in ("https://a.test", "http://localhost.a.test", "null")
    )
    with ApiServer(
        generating_model(tiny_model, script), cors_origins=["https://A.test/"]
    ) as server:
        assert allowed(server, "https://a.test") and not allowed(server, "https://b.test")
    with pytest.raises(ValueError, match="an origin like"):
        ApiSettings(cors_origins=["a.test"])


def test_a_timeout_tells_the_sdks_not_to_retry(api):
    response = post(api, CHAT, timeout=1e-9)
    assert (response.status_code, response.headers["x-should-retry"]) == (408, "false")


@pytest.mark.parametrize(
    ("route", "field"), [(COMPLETIONS, "max_tokens"), (CHAT, "max_completion_tokens")]
)
def test_minus_one_asks_for_all_the_tokens_that_fit(api, script, route, field):
    whole(api, route, **{field: -1})
    assert script.last.stops.max_tokens == CONTEXT - len(script.last.prompt)


def test_enable_thinking_wins_over_the_effort(thinker):
    whole(thinker, CHAT, enable_thinking=False, reasoning_effort="high")
    assert prompt_of(thinker.script).endswith("</think>\n\n")


def test_a_final_message_can_be_continued(api, script):
    fields = {
        "messages": [*HELLO, {"role": "assistant", "content": "It is"}],
        "continue_final_message": True,
    }
    whole(api, CHAT, add_generation_prompt=False, **fields)
    assert prompt_of(script).endswith("assistant\nIt is")
    assert post(api, "/tokenize", **fields).json()["tokens"] == script.last.prompt


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_schema_may_stand_beside_the_type(api, script, kind):
    whole(api, COMPLETIONS, response_format={"type": kind, "schema": {"required": ["zq"]}})
    assert "zq" in script.last.grammar


def test_a_custom_tool_is_called_with_text_and_its_call_goes_back(api, script):
    written, fields = call("jot", input='a "b"\n'), {"tools": [JOT], "tool_choice": JOT}
    script.script = pieces(written)
    message = whole(api, CHAT, **fields)["choices"][0]["message"]
    [made] = message["tool_calls"]
    assert (made["type"], made["custom"]) == ("custom", {"name": "jot", "input": 'a "b"\n'})
    [choice] = joined(events(post(api, CHAT, stream=True, **fields)))
    assert choice["message"]["tool_calls"][0]["custom"] == made["custom"]
    result = {"role": "tool", "tool_call_id": made["id"], "content": "Saved."}
    whole(api, CHAT, messages=[*HELLO, message, result], **fields)
    assert written in prompt_of(script)


def test_the_model_list_gives_the_context_length(api):
    assert [model.max_model_len for model in api.client.models.list()] == [CONTEXT]
