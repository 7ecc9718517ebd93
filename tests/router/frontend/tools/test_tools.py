"""Templates, tool calls and reasoning, through the official client."""

import json
import shutil
from contextlib import contextmanager

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from support.api_server import ApiServer, generating_model
from support.checkpoints import tiny_tokenizer
from support.replies import CHAT, HELLO, chunks, joined, post, refusal, whole

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
LLAMA_WEATHER = '{"name": "weather", "parameters": {"city": "Oslo"}}'
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]

HERMES = (
    "{% for t in tools or [] %}T:{{ t.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function.arguments | tojson }}{% endfor %}|{% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% elif open %}<think>\n{% endif %}"
)
LLAMA = (
    "{% for t in tools or [] %}T:{{ t.function.name }} {% endfor %}{% for m in messages %}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at once') }}{% endif %}"
    "{{ 'ipython' if m.role == 'tool' else m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}|{% endfor %}"
)


@pytest.fixture
def templated(tiny_model, script, tmp_path):
    """A server whose model has this template, and these tags as tokens of their own."""

    @contextmanager
    def serve(template, tags=()):
        folder = shutil.copytree(tiny_model, tmp_path / "model")
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(list(tags))
        tokenizer.save_pretrained(folder)
        if template is None:
            (folder / "chat_template.jinja").unlink()
        else:
            (folder / "chat_template.jinja").write_text(template)
        script.vocabulary = len(tokenizer)
        model = generating_model(str(folder), script)
        with ApiServer(model) as server:
            server.tokenizer = tokenizer
            server.prompt = lambda: tokenizer.decode(script.last.prompt)
            yield server

    return serve


def calls_of(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    return [(function["name"], function["arguments"]) for function in functions]


def second_turn(server, script, said):
    script.script = list(said)
    create = server.client.chat.completions.create
    message = create(model="tiny", messages=HELLO, tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "3"} for c in message.tool_calls]
    create(model="tiny", messages=[*HELLO, message, *results], tools=TOOLS)


def test_the_sdk_assembles_streamed_parallel_calls(api, script):
    script.script = list(f"One moment.\n{WEATHER}\n{NOW}")
    with api.client.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS) as stream:
        (choice,) = stream.get_final_completion().to_dict()["choices"]
    (same,) = whole(api, CHAT, tools=TOOLS)["choices"]
    for each in (choice, same):
        assert (each["message"]["content"], each["finish_reason"]) == ("One moment.", "tool_calls")
        assert calls_of(each) == [("weather", '{"city": "Oslo"}'), ("now", "{}")]
    assert (
        len({call["id"] for each in (choice, same) for call in each["message"]["tool_calls"]}) == 4
    )


def test_a_call_cut_by_the_limit_ends_with_length(api, script):
    script.script, script.finish = list(WEATHER[: WEATHER.index("Oslo")]), "length"
    (streamed,) = joined(chunks(api, CHAT, tools=TOOLS))
    for choice in (streamed, *whole(api, CHAT, tools=TOOLS)["choices"]):
        assert (choice["finish_reason"], calls_of(choice)) == (
            "length",
            [("weather", '{"city": "')],
        )
        assert not choice["message"]["content"]


def test_tool_choice_none_neither_shows_nor_parses_tools(api, script):
    script.script = [WEATHER]
    (choice,) = whole(api, CHAT, tools=TOOLS, tool_choice="none")["choices"]
    whole(api, CHAT)
    assert choice["message"]["content"] == WEATHER
    assert script.requests[0].prompt == script.requests[1].prompt


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "retrieval"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {"name": '"'}}]}, "tools[0].function.name"),
    ],
)
def test_tools_that_cannot_work_are_refused(api, body, param):
    assert refusal(post(api, CHAT, **body)).param == param


def test_a_template_that_knows_no_tools_is_shown_them_and_their_results_as_text(api, script):
    second_turn(api, script, WEATHER + NOW)
    system, _, assistant, results, _ = (
        tiny_tokenizer().decode(script.last.prompt).split("<|im_end|>")
    )
    assert json.dumps(TOOLS[0]["function"]) in system
    assert assistant.endswith(f"assistant\n{WEATHER}\n{NOW}")
    assert results.endswith("user" + "\n<tool_response>\n3\n</tool_response>" * 2)


def test_a_hermes_template_gets_tools_and_calls_as_objects(templated, script):
    with templated(HERMES) as server:
        second_turn(server, script, WEATHER)
    assert server.prompt() == (
        'T:weather T:now user:Hello|assistant:<tool_call>{"city": "Oslo"}|tool:3|'
    )


def test_a_llama_template_gets_one_call_a_turn(templated, script):
    with templated(LLAMA) as server:
        second_turn(server, script, f'{LLAMA_WEATHER}; {{"name": "now", "parameters": {{}}}}')
    assert server.prompt().endswith("assistant:weather|assistant:now|ipython:3|ipython:3|")


def test_a_template_may_refuse_system_turns_and_want_parts(templated):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system.') }}"
        "{% endif %}{{ m.role }}:{{ m.content[0].text }}{% endfor %}"
    )
    with templated(template) as server:
        whole(server, CHAT, tools=TOOLS)
        error = refusal(post(server, CHAT, messages=[{"role": "system", "content": "a"}]))
    assert server.prompt().startswith("user:You can call") and server.prompt().endswith("Hello")
    assert "No system." in error.message


def test_templates_run_in_a_sandbox_and_cannot_come_from_a_request(templated, script):
    with templated(
        "{{ messages[0].content }}{% if go %}{{ go.__class__.__mro__ }}{% endif %}"
    ) as s:
        assert "unsafe" in refusal(post(s, CHAT, chat_template_kwargs={"go": "a"})).message
        error = refusal(post(s, CHAT, chat_template_kwargs={"chat_template": "{{ 1 }}"}))
    assert error.param == "chat_template_kwargs" and not script.requests


def test_a_broken_template_fails_at_start_up_and_a_missing_one_at_chat(
    templated, tiny_model, tmp_path
):
    (tmp_path / "broken").write_text("{% for %}")
    with pytest.raises(ValueError, match="not valid Jinja"):
        generating_model(tiny_model, None, chat_template=str(tmp_path / "broken"))
    with templated(None) as server:
        assert "no chat template" in refusal(post(server, CHAT)).message


def test_reasoning_comes_apart_from_the_answer_and_its_calls(templated, script):
    with templated(HERMES) as server:
        for opening, variables in [("<think>", {}), ("", {"open": True})]:
            script.script = list(f"{opening}\nMaybe {NOW}?\n</think>\n\nSure.{WEATHER}")
            body = {"tools": TOOLS, "chat_template_kwargs": variables}
            (streamed,) = joined(chunks(server, CHAT, **body))
            for choice in (streamed, *whole(server, CHAT, **body)["choices"]):
                assert choice["message"]["reasoning_content"] == f"Maybe {NOW}?"
                assert (choice["message"]["content"], len(calls_of(choice))) == ("Sure.", 1)
        whole(server, CHAT, reasoning_effort="none")
    assert server.prompt().endswith("<think></think>")


def accepted(server, script, texts, **body):
    """Those of `texts` that the request's grammar accepts as a whole answer."""
    whole(server, CHAT, **body)
    matcher = LLMatcher(from_tokenizer(server.tokenizer), script.last.grammar, log_level=0)
    runs = {text: [*server.tokenizer.encode(text), 2] for text in texts}
    return [text for text, run in runs.items() if matcher.validate_tokens(run) == len(run)]


@pytest.mark.parametrize("tags", [[], TAGS], ids=["spelled out", "as tokens"])
def test_the_grammar_allows_exactly_what_the_request_does(templated, script, tags):
    two, chatty, thought = (
        f"{WEATHER}\n{NOW}",
        f"Sure.{WEATHER}",
        f"<think>a<b</think>\n\n{WEATHER}",
    )
    wrong = [WEATHER.replace("Oslo", "Bonn"), NOW.replace("{}", '{"a": 1}'), f"<think>{WEATHER}"]
    texts = ["Hi", '{"a": 1}', WEATHER, NOW, two, chatty, thought, *wrong[: 3 if tags else 2]]
    named = {"type": "function", "function": {"name": "now"}}
    json_object = {"type": "json_object"}
    with templated(HERMES, tags) as server:

        def allows(**body):
            return accepted(server, script, texts, **{"tools": TOOLS} | body)

        assert allows(tool_choice="required") == [WEATHER, NOW, two, thought]
        assert allows(tool_choice="required", parallel_tool_calls=False) == [WEATHER, NOW, thought]
        assert allows(tool_choice="required", reasoning_effort="none") == [WEATHER, NOW, two]
        assert allows(tool_choice=named) == [NOW]
        assert allows(response_format=json_object) == ['{"a": 1}', WEATHER, NOW, two, thought]
        assert allows(tools=STRICT) == ["Hi", '{"a": 1}', WEATHER, chatty, thought]
        body = {"response_format": json_object, "chat_template_kwargs": {"open": True}}
        assert accepted(server, script, ["{}", "hm</think>{}"], **body) == ["hm</think>{}"]


def test_a_llama_grammar_allows_calls_without_tags(templated, script):
    texts = ["Hi", LLAMA_WEATHER, f"{LLAMA_WEATHER}; {LLAMA_WEATHER}", '{"name": "weather"}']
    with templated(LLAMA) as server:
        assert accepted(server, script, texts, tools=TOOLS, tool_choice="required") == texts[1:3]
        assert accepted(server, script, texts, tools=STRICT) == texts[:3]


def test_a_random_model_makes_valid_calls_when_they_are_required(live):
    body = {"tools": TOOLS, "tool_choice": "required", "seed": 1, "n": 16, "temperature": 3}
    body["logit_bias"] = {"2": 6}
    choices = whole(live, CHAT, **body)["choices"]
    assert list(map(calls_of, joined(chunks(live, CHAT, **body)))) == list(map(calls_of, choices))
    assert {choice["finish_reason"] for choice in choices} == {"tool_calls"}
    made = {(name, str(json.loads(text))) for c in choices for name, text in calls_of(c)}
    assert made == {("now", "{}"), ("weather", "{'city': 'Oslo'}"), ("weather", "{'city': 'Rome'}")}


def test_an_explicit_enable_thinking_wins_over_the_effort(templated):
    with templated(HERMES) as server:
        for effort, thinks in [("none", True), ("high", False)]:
            variables = {"enable_thinking": thinks}
            whole(server, CHAT, reasoning_effort=effort, chat_template_kwargs=variables)
            assert server.prompt().endswith("<think></think>") != thinks
