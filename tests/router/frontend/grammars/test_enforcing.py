"""Schemas that llguidance refuses as they are. The oracle is `jsonschema`, on sampled answers."""

import decimal
import json
import pathlib
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from prefixserve.router.frontend.grammars.enforcing import enforceable
from support.checkpoints import tiny_tokenizer
from support.replies import CHAT, post, refusal

HEADER = "x-unenforced-keywords"
FLAG, DIGIT = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}
DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}  # as of pydantic 2.12


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def holding(schema):
    return closed(a=schema, b=DIGIT) | {"required": ["a", "b"]}


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": FLAG}


class Bus(pydantic.BaseModel, extra="forbid"):
    by: Literal["bus"] = "bus"


class Foot(pydantic.BaseModel, extra="forbid"):
    by: Literal["foot"] = "foot"


class Trip(pydantic.BaseModel, extra="forbid"):
    ticket: pydantic.UUID4
    price: Annotated[decimal.Decimal, pydantic.WithJsonSchema(DECIMAL)]
    map: pathlib.Path
    leg: Annotated[Bus | Foot, pydantic.Field(discriminator="by")]


WHOLLY = {
    "pydantic": Trip.model_json_schema(),
    "any names": record({"type": "string"}),
    "listed names": record({"type": "string", "enum": ["x", "y"]}),
    "patterned names": record({"pattern": "^[a-c]$"}),
    "short names": record({"maxLength": 1}),
    "zod's optional": holding({"anyOf": [{"not": {}}, FLAG]}),
    "dependencies": closed(a=FLAG, b=FLAG, c=FLAG) | {"dependentRequired": {"a": ["c"]}},
    "a forbidden name": closed(a=FLAG, b=FLAG) | {"not": {"required": ["a"]}},
    "unevaluated": {"type": "object", "properties": {"a": FLAG}, "unevaluatedProperties": False},
    "no demand": holding({"type": "array", "items": FLAG, "uniqueItems": False, "maxItems": 2}),
    "unknown dialect": holding(FLAG) | {"$schema": "urn:other", "$id": "#x"},
}
PARTLY = {  # and what is left of `a`
    "uniqueItems": ({"type": "array", "maxItems": 2, "uniqueItems": True}, {"maxItems": 2}),
    "not": (DIGIT | {"not": {"const": 1}}, DIGIT),
    "if, then": (DIGIT | {"if": {"minimum": 5}, "then": {"const": 7}}, DIGIT),
    "oneOf": ({"oneOf": [DIGIT, {"enum": [3, None]}]}, {"anyOf": [DIGIT, {"type": "null"}]}),
    "format": ({"type": "string", "format": "colour", "maxLength": 2}, {"maxLength": 2}),
    "pattern": ({"type": "string", "pattern": r"^(?!(a)\))[a-c]$"}, {"enum": [*"abc"]}),
    "$ref": (FLAG | {"$ref": "other.json"}, FLAG),
    "type": ({"type": "any", "enum": [1, 2]}, {"enum": [1, 2]}),
    "minProperties": (closed(x=FLAG, y=FLAG, z=FLAG) | {"minProperties": 2}, {"type": "object"}),
}


def format_of(schema, strict=None):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}


def tool(name, schema, strict=None):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def sampled(live, **fields):
    ends = {str(tiny_tokenizer().encode(character)[0]): 5 for character in '"},'}
    reply = post(live, CHAT, n=8, seed=2, max_tokens=400, logit_bias=ends, **fields)
    choices = reply.raise_for_status().json()["choices"]
    messages = [choice["message"] for choice in choices if choice["finish_reason"] != "length"]
    assert len(messages) >= 4
    return messages, reply.headers.get(HEADER)


@pytest.mark.parametrize("name", WHOLLY)
def test_what_can_be_said_another_way_is_enforced_even_when_strict(live, name):
    messages, unenforced = sampled(live, response_format=format_of(WHOLLY[name], strict=True))
    assert unenforced is None
    for message in messages:
        jsonschema.Draft202012Validator(WHOLLY[name]).validate(json.loads(message["content"]))
        assert name != "pydantic" or Trip.model_validate_json(message["content"])


@pytest.mark.parametrize("keywords", PARTLY)
def test_the_rest_is_enforced_around_what_the_header_names_and_strict_refuses(live, keywords):
    schema, left = map(holding, PARTLY[keywords])
    messages, unenforced = sampled(live, response_format=format_of(schema))
    assert unenforced == keywords
    for message in messages:
        jsonschema.validate(json.loads(message["content"]), left)
    error = refusal(post(live, CHAT, response_format=format_of(schema, strict=True)))
    assert keywords.split(",")[0] in error.message


def test_a_schema_that_was_accepted_is_not_touched():
    schema = holding({"oneOf": [FLAG, DIGIT | {"format": "int32"}]})
    assert enforceable(schema) == (schema, {}, None)


def test_one_tools_schema_never_fails_anothers(live):
    odd = [holding(PARTLY["not"][0]), holding({"enum": []}), {"x-guidance": {"lenient": 1}}]
    tools = [
        *(tool(f"odd{at}", each) for at, each in enumerate(odd)),
        tool("f", holding(FLAG), True),
    ]
    reply = post(live, CHAT, tools=tools, tool_choice="required", max_tokens=3)
    assert reply.status_code == 200 and reply.headers[HEADER] == "not, parameters, x-guidance"


@pytest.mark.parametrize("count", [500, 1500])
def test_many_optional_properties_work(live, count):
    schema = {"type": "object", "properties": {f"p{at}": FLAG for at in range(count)}}
    reply = post(live, CHAT, response_format=format_of(schema, True), seed=1, max_tokens=40)
    assert reply.raise_for_status().json()["choices"][0]["message"]["content"].startswith("{")
