"""Work that grows with a request or its reply is linear, and is not done on the event loop.

`tests/bench/serving/request_growth.py` times the same cases.
"""

import asyncio
import sys
import threading

import orjson
import pytest

from prefixserve.router.api.agents.history import History
from prefixserve.router.frontend.conversation import Message
from prefixserve.router.frontend.grammars import lark_regex
from prefixserve.router.frontend.templates import history
from prefixserve.router.frontend.tools.parsing import ChoiceParser
from support import large_requests
from support.large_requests import CASES, application, post

LARGE = {  # each count is enough for a thread
    "/v1/chat/completions: text parts": 4000,
    "/v1/messages: thinking blocks": 4000,
    "/v1/messages: tool uses": 2000,
    "/v1/messages/count_tokens: thinking blocks": 2000,
    "/v1/responses: calls": 2000,
    "/v1/responses: chosen tools": 2000,
    "/v1/rerank: too many documents": 6000,
}


@pytest.fixture(scope="module")
def app(tiny_model):
    return application(tiny_model)


def lines_run(app, name, count):
    """The status, and how many lines of Python the event loop's thread ran for the request."""
    case, lines = CASES[name], 0
    data = orjson.dumps(case.body(count))

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    async def request():
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            return await post(app, case.route, data)
        finally:
            sys.settrace(previous)

    return asyncio.run(request())[0], lines


@pytest.mark.parametrize("name", LARGE)
def test_the_event_loop_does_no_more_for_a_body_of_twice_the_size(app, name):
    lines_run(app, name, 1)
    (status, lines), (_, for_twice) = (lines_run(app, name, n * LARGE[name]) for n in (1, 2))
    assert status in (200, 400)
    assert for_twice - lines < LARGE[name] / 2


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("/v1/chat/completions: tokens in a reply", 5000),
        ("/v1/chat/completions: logprobs", 500),
        ("/v1/completions: prompts", 500),
        ("/v1/completions: echoed ids", 1000),
        ("/v1/completions: echoed logprobs", 500),
        ("/v1/completions: prompt logprobs", 500),
        ("/v1/messages: calls in a reply", 5000),
        ("/v1/responses: calls in a reply", 5000),
        ("/v1/embeddings: inputs", 20),
    ],
)
def test_only_a_large_reply_is_written_on_another_thread(app, monkeypatch, name, count):
    case, threads, dumps = CASES[name], set(), orjson.dumps

    def noted(content, **options):
        threads.add(threading.current_thread())
        return dumps(content, **options)

    def writers(count):
        threads.clear()
        assert asyncio.run(post(app, case.route, dumps(case.body(count))))[0] == 200
        return threads

    monkeypatch.setattr(orjson, "dumps", noted)
    assert writers(count) and threading.current_thread() not in threads
    if not any(word in name for word in ("logprobs", "echoed")):
        assert writers(1) == {threading.current_thread()}


def test_a_turns_thoughts_are_joined_once(monkeypatch):
    written, write = [], Message.__setattr__

    def noted(message, name, value):
        written.append(value)
        write(message, name, value)

    monkeypatch.setattr(Message, "__setattr__", noted)
    blocks = History()
    for thought in "abc":
        blocks.add_reasoning(thought)
    assert written in ([], ["a\nb\nc"])
    assert [message.reasoning_content for message in blocks.messages()] == written == ["a\nb\nc"]


@pytest.mark.parametrize(
    ("reshape", "role"), [(history.with_one_system_turn, "system"), (history.alternating, "user")]
)
def test_a_run_of_turns_is_joined_once(monkeypatch, reshape, role):
    joins, joined = [], history.joined
    monkeypatch.setattr(history, "joined", lambda *turns: joins.append(turns) or joined(*turns))
    turns = [{"role": "user", "content": "a"}, *[{"role": role, "content": "b"}] * 50]
    assert reshape(turns) == [{"role": "user", "content": "a" + "\n\nb" * 50}]
    assert len(joins) == 1


@pytest.mark.parametrize("quote", ['"', "/"])
def test_a_grammar_is_read_no_further_than_its_first_unclosed_quote(quote):
    """Each later quote would search the rest of the line again."""
    assert lark_regex.regex_of('start: "a"\nunused: "b"') == "(a)"
    assert lark_regex.regex_of(f'start: "a"\nunused: {quote}' + f"\\{quote}" * 50) is None


def test_the_backlog_of_a_slow_reader_is_parsed_on_another_thread(app, monkeypatch):
    threads, feed = [], ChoiceParser.feed

    def noted(*arguments):
        threads.append(threading.current_thread())
        return feed(*arguments)

    monkeypatch.setattr(ChoiceParser, "feed", noted)
    monkeypatch.setattr(large_requests, "TOKENS_AT_ONCE", 2000)
    case = CASES["/v1/chat/completions: calls in a reply"]
    asyncio.run(post(app, case.route, orjson.dumps(case.body(2001) | {"stream": True})))
    assert [each is threading.current_thread() for each in threads] == [False, True]


def test_the_event_loop_turns_between_the_prompts_of_one_request(app, monkeypatch):
    """Dispatching a prompt hashes all its blocks."""
    order, generate = [], large_requests.Verbose.generate

    async def noted(*arguments):
        order.append("prompt")
        asyncio.get_running_loop().call_soon(order.append, "turn")
        return await generate(*arguments)

    monkeypatch.setattr(large_requests.Verbose, "generate", noted)
    case = CASES["/v1/completions: prompts"]
    asyncio.run(post(app, case.route, orjson.dumps(case.body(4) | {"max_tokens": 500})))
    assert order == ["prompt", "turn"] * 4
