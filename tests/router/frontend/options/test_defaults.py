"""A configured default works as if the request had given it, and the request's own value wins."""

import json
import shutil
from contextlib import ExitStack

import pytest

from support.api_server import ApiServer, generating_model
from support.local import local_server
from support.replies import CHAT, COMPLETIONS, HELLO, chunks, post, refusal, whole

TOOLS = [{"type": "function", "function": {"name": "now"}}]
OTHER_TOOLS = [{"type": "function", "function": {"name": "later"}}]
JSON = {"type": "json_object"}
GREEDY = {"strategy": "greedy"}


@pytest.fixture
def with_defaults(tiny_model, script):
    with ExitStack() as stack:

        def serve(chat_template=None, **defaults):
            settings = {"chat_template": chat_template, "defaults": defaults}
            return stack.enter_context(ApiServer(generating_model(tiny_model, script, **settings)))

        yield serve


@pytest.mark.parametrize(
    ("route", "defaults", "given", "meant"),
    [
        (CHAT, {"response_format": JSON}, {}, {"response_format": JSON}),
        (COMPLETIONS, {"response_format": JSON}, {}, {"response_format": JSON}),
        (CHAT, {"response_format": JSON}, {"response_format": {"type": "text"}}, {}),
        (CHAT, {"tools": TOOLS}, {}, {"tools": TOOLS}),
        (CHAT, {"tools": TOOLS, "tool_choice": "required"}, {"tools": []}, {}),
        (CHAT, {"tool_choice": "required"}, {}, {}),
        (
            CHAT,
            {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
            {"tools": OTHER_TOOLS},
            {"tools": OTHER_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (COMPLETIONS, {"tools": TOOLS, "reasoning_effort": "low"}, {}, {}),
        (COMPLETIONS, {"echo": True}, {}, {"echo": True}),
        (CHAT, {"echo": True, "return_token_ids": True}, {}, {"return_token_ids": True}),
    ],
)
def test_a_default_equals_the_field_it_stands_for(
    api, with_defaults, script, route, defaults, given, meant
):
    ours, plain = whole(with_defaults(**defaults), route, **given), whole(api, route, **meant)
    first, second = script.requests
    assert (first.prompt, first.grammar) == (second.prompt, second.grammar)
    assert ours["choices"] == plain["choices"]


def test_one_default_for_logprobs_serves_both_routes(live, tiny_model):
    body = {"temperature": 0, "max_tokens": 2}
    with local_server(tiny_model, requests={"defaults": {"logprobs": 3}}) as server:
        for route, given, meant in [
            (COMPLETIONS, {}, {"logprobs": 3}),
            (CHAT, {}, {"logprobs": True, "top_logprobs": 3}),
            (CHAT, {"top_logprobs": 1}, {"logprobs": True, "top_logprobs": 1}),
            (CHAT, {"logprobs": False}, {}),
        ]:
            ours, plain = whole(server, route, **body, **given), whole(live, route, **body, **meant)
            assert ours["choices"] == plain["choices"]


def test_streams_can_carry_usage_by_default(with_defaults):
    server = with_defaults(stream_options={"include_usage": True})
    assert chunks(server, CHAT)[-1]["usage"]["completion_tokens"] == 2
    assert "usage" not in chunks(server, CHAT, stream_options={})[-1]


def test_tokenize_sees_the_defaults_that_shape_a_prompt(with_defaults, script, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ enable_thinking }}{% for m in messages %} {{ m.content }}{% endfor %}")
    server = with_defaults(str(template), tools=TOOLS, reasoning_effort="none")
    for fields, start in [
        ({}, "False"),
        ({"chat_template_kwargs": {"enable_thinking": 1}}, "1"),
    ]:
        whole(server, CHAT, **fields)
        tokens = post(server, "/tokenize", messages=HELLO, **fields).json()["tokens"]
        text = post(server, "/detokenize", tokens=tokens).json()["prompt"]
        assert tokens == script.last.prompt
        assert text.startswith(f"{start} ") and json.dumps("now") in text


@pytest.mark.parametrize(
    ("defaults", "said"),
    [
        ({"response_format": {"type": "xml"}}, "response_format is .*'json_object'"),
        ({"tools": [{"type": "function"}]}, r"tools\[0\].function is required"),
        ({"tools": TOOLS * 2}, "the same name"),
        ({"stream_options": {"usage": True}}, "stream_options.usage is unknown"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"not": {"const": 1}}, "strict": True},
                }
            },
            "cannot be enforced.*not",
        ),
        ({"stop_token_ids": [320]}, "token id 320"),
        ({"logit_bias": {"the": 1}}, "keys are token ids"),
        ({"use_beam_search": True, "beam_width": 2, "n": 3}, "at most beam_width, 2"),
        ({"use_beam_search": True, "response_format": JSON}, "Beam search cannot enforce"),
    ],
)
def test_a_default_that_no_request_could_give_fails_at_start_up(tiny_model, defaults, said):
    with pytest.raises(ValueError, match=rf"(?s)^requests\.defaults: .*{said}"):
        generating_model(tiny_model, None, defaults=defaults)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_under_the_greedy_strategy_a_request_without_a_temperature_gets_0(
    live, tiny_model, tmp_path, route
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.7}')
    body = {"n": 2, "max_tokens": 4}
    with local_server(str(folder), speculation=GREEDY, kv_cache_gb=0.05) as server:
        ours, plain = whole(server, route, **body), whole(live, route, temperature=0, **body)
        assert ours["choices"] == plain["choices"]
        assert refusal(post(server, route, temperature=0.7)).param == "temperature"


def test_under_the_greedy_strategy_a_default_temperature_above_0_fails_at_start_up(tiny_model):
    generating_model(tiny_model, None, speculation=GREEDY, defaults={"temperature": 0})
    for defaults in {"temperature": 0.5}, {"temperature": [0, 1], "n": 2}:
        with pytest.raises(ValueError, match=r"^requests\.defaults: temperature is .* greedy"):
            generating_model(tiny_model, None, speculation=GREEDY, defaults=defaults)
