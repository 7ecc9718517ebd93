"""Flattening a tool's schema, for the formats whose arguments are not written as JSON."""

import itertools

import pytest
from jsonschema import Draft202012Validator

from prefixserve.router.frontend.tools.branches import branches
from prefixserve.router.frontend.tools.values import types_by_argument

VALUES = [-1, 0, 3, 7, 12, "", "a", "b", "abcd", {"n": 1}, {"n": 5}, {"n": 9}, {"n": "5"}]


def test_a_reference_into_a_list_keeps_its_type():
    either = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    root = {"properties": {"a": either, "b": {"$ref": "#/properties/a/anyOf/0"}}}
    assert types_by_argument(root)["b"] == {"string"}


@pytest.mark.parametrize(
    "parts",
    [
        [{"type": "integer", "minimum": 3, "maximum": 7}, {"minimum": 0, "maximum": 12}],
        [{"enum": ["a", "b"]}, {"enum": ["b", "abcd"]}],
        [
            {"type": "object", "properties": {"n": {"type": "integer", "minimum": 2}}},
            {"properties": {"n": {"maximum": 6}}},
        ],
    ],
)
def test_flattening_keeps_the_constraints_of_every_part(parts):
    def accepted(schema):
        return list(filter(Draft202012Validator(schema).is_valid, VALUES))

    schema = {"allOf": parts}
    assert accepted({"anyOf": branches(schema, schema)}) == accepted(schema) != []


PARTS = [
    *({"type": each} for each in ("integer", "number", ["string", "integer"], "array")),
    *({"pattern": "^a"}, {"pattern": "d$"}, {"multipleOf": 3}, {"multipleOf": 2}),
    *({"const": "a"}, {"const": 3}, {"enum": ["a", 12, "abcd"]}),
    *({"not": {"const": 3}}, {"not": {"const": "a"}}, {"allOf": [{"minimum": 1}, {"maximum": 7}]}),
    {"anyOf": [{"type": "string"}, {"type": "array"}]},
    {"anyOf": [{"const": "a"}, {"const": 7}]},
    *({"items": {"minimum": 2}}, {"items": {"maximum": 6}}),
    {"prefixItems": [{"const": 1}], "items": {"minimum": 5}},
    *({"$ref": "#/$defs/small"}, {"$ref": "#/$defs/large"}),
    {"type": "object", "properties": {"n": {"minimum": 2}}, "additionalProperties": False},
    {"type": "object", "properties": {"m": {}}, "additionalProperties": {"maximum": 6}},
    {"type": "object", "patternProperties": {"^n": {}}, "additionalProperties": False},
]


def test_any_two_parts_flatten_to_what_a_validator_accepts():
    values = [*VALUES, 1.5, "ab", "cd", [1], [5], [9], [1, 5], {"m": 1}, {"n": 5, "m": 1}, {}]
    definitions = {"$defs": {"small": {"maximum": 7}, "large": {"minimum": 3}}}

    def accepted(schema):
        return list(filter(Draft202012Validator(schema | definitions).is_valid, values))

    for first, second in itertools.product(PARTS, repeat=2):
        schema = {"allOf": [first, second]}
        flat = [
            {keyword: value for keyword, value in branch.items() if value is not None}
            for branch in branches(schema, definitions)
        ]
        assert accepted({"anyOf": flat or [False]}) == accepted(schema), schema
