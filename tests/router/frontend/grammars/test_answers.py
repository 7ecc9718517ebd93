"""Formats that promise a valid answer keep that promise for keywords that no grammar enforces."""

import asyncio
import json
import socket

import pytest

from prefixserve.configs.api import Limits
from prefixserve.router.frontend.events import Choice, Finish, Prompt, Text
from prefixserve.router.frontend.grammars.answers import AnswerCheck
from prefixserve.router.frontend.options.options import Caller
from prefixserve.workers.common.protocol.errors import InvalidRequest
from support.replies import CHAT, COMPLETIONS, HELLO, post, refusal

UNIQUE = {"type": "array", "uniqueItems": True}
IN_MESSAGES = {"format": {"type": "json_schema", "schema": UNIQUE}}
PROMISES = [
    (CHAT, {"structured_outputs": {"json": UNIQUE}}),
    (CHAT, {"guided_json": UNIQUE}),
    (COMPLETIONS, {"structured_outputs": {"json": UNIQUE}, "prompt": ["a", "b"], "echo": True}),
    (COMPLETIONS, {"guided_json": json.dumps(UNIQUE), "n": 2}),
    ("/v1/messages", {"output_config": IN_MESSAGES, "messages": HELLO, "max_tokens": 9}),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("route", "fields"), PROMISES)
def test_an_invalid_answer_fails_by_its_keyword(api, script, route, fields, stream):
    script.script = ["[1,", "2]"]
    valid = post(api, route, stream=stream, **fields)
    assert valid.status_code == 200 and '"error"' not in valid.text
    script.script = ["[1,", "1]"]
    invalid = post(api, route, stream=stream, **fields)
    assert invalid.status_code == (200 if stream else 400)
    assert '"error"' in invalid.text and "keyword uniqueItems" in invalid.text
    assert '"stop"' not in invalid.text and "end_turn" not in invalid.text
    assert not script.open_streams


@pytest.mark.parametrize("finish", ["length", "stop"])
def test_an_answer_that_is_cut_short_is_reported_as_usual(api, script, finish):
    script.script, script.finish = ["[1,", "1"], finish
    assert post(api, CHAT, guided_json=UNIQUE).json()["choices"][0]["finish_reason"] == finish


def test_a_response_format_that_is_not_strict_only_names_the_keyword(api, script):
    script.script = ["[1,1]"]
    reply = post(api, CHAT, response_format={"type": "json_schema", "schema": UNIQUE})
    assert (reply.status_code, reply.headers["x-unenforced-keywords"]) == (200, "uniqueItems")


@pytest.mark.parametrize(
    ("keyword", "schema", "valid", "invalid"),
    [
        ("uniqueItems", {"anyOf": [UNIQUE, {"type": "null"}]}, [1, True], [1, 1]),
        ("uniqueItems", UNIQUE | {"items": {"multipleOf": 0.01}}, [0.07], [0.07, 0.07]),
        ("uniqueItems", UNIQUE | {"items": {"pattern": r"^\p{L}$"}}, ["é"], ["é", "é"]),
        ("uniqueItems", UNIQUE | {"items": [{"type": "integer"}]}, [1, 2], [1, 1]),
        ("contains", {"type": "array", "contains": {"const": 1}}, [2, 1], [2]),
        ("not", {"type": "integer", "not": {"const": 1}}, 2, 1),
        ("then", {"type": "integer", "if": {"minimum": 5}, "then": {"const": 7}}, 7, 6),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"enum": [3, None]}]}, 4, 3),
        ("pattern", {"type": "string", "pattern": "^(?!a)[a-c]$"}, "b", "a"),
        ("format", {"type": "string", "format": "regex"}, "a+", "("),
        ("dependencies", {"dependencies": {name: ["z"] for name in "abcde"}}, {}, {"a": 1}),
    ],
)
def test_each_kind_of_keyword_is_checked(api, script, keyword, schema, valid, invalid):
    script.script = [json.dumps(valid)]
    assert post(api, CHAT, guided_json=schema).status_code == 200
    script.script = [json.dumps(invalid)]
    assert f"keyword {keyword}," in refusal(post(api, CHAT, guided_json=schema)).message


def test_another_document_is_never_fetched(api, script):
    script.script = ["1"]
    with socket.create_server(("127.0.0.1", 0)) as own:
        schema = {"$ref": f"http://127.0.0.1:{own.getsockname()[1]}/schema.json"}
        assert "against $ref" in refusal(post(api, CHAT, guided_json=schema)).message
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_endless_validation_is_stopped_and_blocks_nothing(anyio_backend):
    def finished(schema, answer, seconds):
        caller = Caller(limits=Limits(schema_cpu_s=seconds))
        events = [Text(json.dumps(answer)), Finish("stop")]
        choice = Choice(0, Prompt([]), events, "", [], None, "stop", None)
        return AnswerCheck(schema, schema, caller).add([choice])

    backtracking = {"patternProperties": {"^(a|a)+$": True}}
    endless = asyncio.create_task(finished(backtracking, {"a" * 80 + "!": 1}, 0.1))
    await asyncio.sleep(0)
    assert not endless.done()
    with pytest.raises(InvalidRequest, match="against patternProperties within"):
        await endless
    await finished(UNIQUE, [1, 2], 10)
