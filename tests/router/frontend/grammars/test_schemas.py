"""Structured output from a model with random weights, which nothing but the grammar holds back."""

import json
import re

import jsonschema
import pytest

from support.checkpoints import tiny_tokenizer
from support.replies import CHAT, COMPLETIONS, post, refusal, whole

TOKENIZER = tiny_tokenizer()
WORD = {"type": "string", "minLength": 1, "maxLength": 6}


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = {
    "flat": closed(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 130}),
    "enum": {"enum": ["red", 3, None, ["a"], {"k": "é"}]},
    "number": {"type": "number", "exclusiveMinimum": -1.5, "maximum": 20},
    "array": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    "tuple": {"type": "array", "prefixItems": [WORD, {"type": "null"}], "items": False},
    "pattern": closed(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        address={"type": "string", "format": "ipv4"},
    ),
    "optional": closed(a=WORD, b={"type": ["integer", "null"], "multipleOf": 5}) | {"required": []},
    "union": {"oneOf": [closed(kind={"const": "cat"}, name=WORD), closed(kind={"const": "dog"})]},
    "recursive": {
        "$ref": "#/$defs/node",
        "$defs": {"node": closed(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
    },
    "intersection": {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 999}]},
}


def format_of(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **fields}}


def bias(text, amount):
    return {str(TOKENIZER.encode(character)[0]): amount for character in text}


@pytest.mark.parametrize("name", SCHEMAS)
def test_twenty_samples_of_each_schema_validate_or_end_with_length(live, name):
    schema = SCHEMAS[name]
    reply = whole(live, CHAT, response_format=format_of(schema), n=20, seed=5, max_tokens=160)
    complete = [c["message"]["content"] for c in reply["choices"] if c["finish_reason"] == "stop"]
    assert len(complete) >= 10 and len(set(complete)) > 1
    for text in complete:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_json_object_gives_an_object(live):
    body = {"response_format": {"type": "json_object"}, "logit_bias": bias('"}', 4)}
    for choice in whole(live, COMPLETIONS, n=8, seed=1, max_tokens=400, **body)["choices"]:
        assert isinstance(json.loads(choice["text"]), dict)


@pytest.mark.parametrize("through", ["response_format", "tools"])
def test_a_model_that_prefers_white_space_still_closes_its_object(live, through):
    schema = closed(a={"type": "boolean"}, b={"type": "array", "maxItems": 0})
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    bodies = {
        "response_format": {"response_format": format_of(schema)},
        "tools": {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False},
    }
    body = {"logit_bias": bias(" \n\t", 100), "return_token_ids": True, "max_tokens": 600}
    (choice,) = whole(live, CHAT, seed=1, **bodies[through], **body)["choices"]
    assert choice["finish_reason"] != "length"
    assert max(map(len, re.findall(r"\s+", TOKENIZER.decode(choice["token_ids"])))) == 16


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (closed(a={"not": {"const": 1}}), '"not"'),
        ({"if": {"type": "string"}, "then": {"minLength": 1}}, '"if"'),
        ({"propertyNames": {"format": "uuid"}}, "propertyNames"),
        (closed(a={"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        (closed(a={"type": "string", "format": "colour"}), "colour"),
        (closed(a={"type": "string", "pattern": "(?=a)"}), "look-around"),
        ({"$ref": "other.json"}, "other.json"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
    ],
)
def test_with_strict_an_unsupported_keyword_is_named_and_never_dropped(api, script, schema, named):
    error = refusal(post(api, CHAT, response_format=format_of(schema, strict=True), stream=True))
    assert error.param == "response_format" and named in error.message
    if schema.get("type") != "array":
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
        error = refusal(post(api, CHAT, tools=[tool], tool_choice="required"))
        assert error.param == "tools" and named in error.message and "of f" in error.message
    assert not script.requests


def test_a_schema_that_no_answer_can_satisfy_is_refused(live):
    for schema in ({"type": "integer", "minimum": 2, "maximum": 1}, {"$ref": "#"}):
        refusal(post(live, CHAT, response_format=format_of(schema), stream=True, max_tokens=9))
