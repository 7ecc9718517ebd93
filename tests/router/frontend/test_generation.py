"""The front end by itself, with no HTTP around it."""

import asyncio
import re
from typing import get_args

import pytest

from prefixserve.configs.api import RequestSettings
from prefixserve.router.frontend.conversation import Conversation
from prefixserve.router.frontend.events import (
    CallArguments,
    CallStart,
    Finish,
    Reasoning,
    Text,
    Usage,
)
from prefixserve.router.frontend.options.options import Caller, Options
from prefixserve.router.frontend.options.validation import validated
from prefixserve.router.frontend.tools.formats import FORMATS
from prefixserve.workers.common.protocol.errors import InvalidRequest
from prefixserve.workers.serving.in_process import InProcessGenerator
from support.api_server import generating_model
from support.engines import make_engine
from support.replies import CHAT, COMPLETIONS, HELLO, whole
from support.scripted import CONTEXT, HANG

TOOLS = [{"type": "function", "function": {"name": "now"}}]


@pytest.fixture
def scripted(tiny_model, script):
    return generating_model(tiny_model, script)


@pytest.fixture(scope="module")
def real(tiny_model):
    with InProcessGenerator(make_engine(tiny_model, kv_cache_gb=0.05)) as generator:
        yield generating_model(tiny_model, generator)


def chat(model, tools=None, caller=None, **options):
    conversation = validated(Conversation, {"messages": HELLO, "tools": tools})
    return asyncio.run(model.chat(conversation, validated(Options, options), caller or Caller()))


def complete(model, prompts=("Hello",), **options):
    return asyncio.run(model.complete(prompts, validated(Options, options), Caller()))


def test_a_conversation_makes_the_request_that_the_chat_route_makes(scripted, api, script):
    options = {"seed": 1, "top_k": 3, "cache_salt": "s", "response_format": {"type": "json_object"}}
    asyncio.run(chat(scripted, TOOLS, **options).gather())
    whole(api, CHAT, tools=TOOLS, **options)
    ours, routed = script.requests
    for field in ("prompt", "sampling", "stops", "grammar", "salt"):
        assert getattr(ours, field) == getattr(routed, field)


def test_events_come_in_the_order_of_the_text_beside_the_raw_text(tiny_model, script, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[-1].content }}<think>")
    script.script = ["hm</think>A", '<tool_call>{"name": "now", "arguments": {}}</tool_call>B']
    generation = chat(generating_model(tiny_model, script, chat_template=str(template)), TOOLS)
    (choice,) = asyncio.run(generation.gather())
    start = CallStart(0, choice.events[2].id, "now")
    expected = [Reasoning("hm"), Text("A"), start, CallArguments(0, "{}"), Text("B")]
    assert choice.events == [*expected, Finish("tool_calls")]
    assert (choice.text, choice.finish_reason) == ("".join(script.script), "stop")
    assert generation.usage == Usage(
        len(script.last.prompt), completion_tokens=2, reasoning_tokens=2
    )


def test_work_starts_with_the_stream_and_stops_when_it_is_closed(scripted, script):
    script.script = ["a", HANG]
    generation = chat(scripted)
    assert not script.requests

    async def read_one():
        stream = generation.stream()
        (first,) = await anext(stream)
        await stream.aclose()
        return first.events, script.open_streams

    assert asyncio.run(read_one()) == ([Text("a")], 0)


def test_an_option_set_to_none_gets_no_default(scripted, script):
    asyncio.run(complete(scripted, [[5] * 8], max_tokens=None).gather())
    assert script.last.stops.max_tokens == CONTEXT - 8


def test_a_refusal_uses_the_callers_name_for_the_option(scripted):
    with pytest.raises(InvalidRequest, match=r"^samples is 129"):
        chat(scripted, caller=Caller(names={"n": "samples"}), n=129)


def test_prompts_and_choices_carry_what_the_completions_route_reports(real, live):
    prompts, options = ["Hello", "the other tone"], {"n": 2, "seed": 4, "max_tokens": 3}
    generation = complete(real, prompts, echo=True, logprobs=True, **options)
    reply = whole(
        live, COMPLETIONS, prompt=prompts, echo=True, logprobs=0, return_token_ids=True, **options
    )
    for ours, routed in zip(asyncio.run(generation.gather()), reply["choices"], strict=True):
        assert (ours.index, ours.prompt.text + ours.text) == (routed["index"], routed["text"])
        assert ours.prompt.token_ids == routed["prompt_token_ids"]
        assert ours.token_ids == routed["token_ids"]
        logprobs = [entry.logprob for entry in ours.prompt.logprobs + ours.logprobs]
        assert logprobs == pytest.approx(routed["logprobs"]["token_logprobs"][1:], abs=1e-3)


@pytest.mark.parametrize("ask", [chat, complete])
@pytest.mark.parametrize(
    ("language", "pattern"),
    [
        ({"regex": r"[0-9]{2}/[ab]"}, r"[0-9]{2}/[ab]"),
        ({"choice": ['say "é"', "a\nb", "🙂"]}, 'say "é"|a\nb|🙂'),
        ({"grammar": 'start: "(" TEXT ")"\nTEXT: /[xy]{1,3}/'}, r"\([xy]{1,3}\)"),
        ({"grammar": 'root ::= "n=" digit digit\ndigit ::= [0-9]'}, "n=[0-9]{2}"),
    ],
)
def test_an_answer_keeps_to_a_regex_a_choice_or_a_grammar(real, ask, language, pattern):
    generation = ask(real, structured_outputs=language, n=4, seed=0, max_tokens=20)
    for choice in asyncio.run(generation.gather()):
        assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


@pytest.mark.parametrize(
    "language",
    [
        {"regex": "("},
        {"grammar": "start: missing"},
        {"grammar": "root ::= ("},
    ],
)
def test_a_language_that_cannot_be_enforced_is_refused_by_name(scripted, language):
    with pytest.raises(InvalidRequest, match="structured_outputs"):
        chat(scripted, structured_outputs=language)


def test_the_config_can_name_every_tool_format():
    assert get_args(RequestSettings.model_fields["tool_format"].annotation) == ("auto", *FORMATS)
