"""Flattening a tool's schema, for the formats whose arguments are not written as JSON."""

import pytest
from jsonschema import Draft202012Validator

from prefixserve.router.frontend.tools.values import branches, types_by_argument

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
