"""Tools' schemas that chat templates tend to lose parts of. Each word `w_...` must be shown."""

import json
import re

from prefixserve.router.frontend.conversation import Conversation
from prefixserve.router.frontend.options.validation import validated
from prefixserve.router.frontend.templates.chat_template import ChatTemplate
from support.formats import byte_tokenizer

TEXT = {"type": "string", "description": "w_text"}
BOX = {"type": "object", "properties": {"w_inner": TEXT}}
PROPERTIES = {
    "plain": {"w_a": TEXT},
    "no description": {"w_a": {"type": "integer"}},
    "no type": {"w_a": {}, "w_b": True},
    "nullable": {"w_a": {"type": ["string", "null"], "description": "w_text"}},
    "null": {"w_a": {"type": "null"}},
    "optional": {"w_a": {"anyOf": [BOX, {"type": "null"}]}},
    "one of": {"w_a": {"oneOf": [BOX, {"const": "w_const"}]}},
    "all of": {"w_a": {"allOf": [BOX]}},
    "enum": {"w_a": {"type": "string", "enum": ["w_x", "w_y"]}, "w_b": {"enum": ["w_z"]}},
    "nested": {"w_a": {"type": "object", "properties": {"w_b": BOX}}},
    "list": {"w_a": {"type": "array", "items": BOX}},
    "list of choices": {"w_a": {"type": "array", "items": {"type": "string", "enum": ["w_x"]}}},
    "tuple": {"w_a": {"type": "array", "prefixItems": [TEXT, BOX]}},
    "map": {"w_a": {"type": "object", "additionalProperties": BOX}},
    "open object": {"w_a": {"type": "object", "additionalProperties": True}},
    **{
        f"named {name}": {name: TEXT, "w_a": {"type": "object", "properties": {name: BOX}}}
        for name in ("description", "type", "properties", "required", "nullable", "items")
    },
}
NODE = {"type": "object", "properties": {"w_next": {"$ref": "#/$defs/Node"}, "w_box": BOX}}
SCHEMAS = {name: {"type": "object", "properties": each} for name, each in PROPERTIES.items()} | {
    "recursive reference": {
        "properties": {"w_a": {"$ref": "#/$defs/Node"}},
        "$defs": {"Node": NODE},
    },
    "union of objects": {"type": "object", "anyOf": [BOX, {"properties": {"w_a": TEXT}}]},
}


def template_of(source):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = source
    return ChatTemplate(tokenizer, "auto")


def prompt_with(template, *schemas):
    functions = [
        {"name": f"f{index}", "description": "w_does", "parameters": schema}
        for index, schema in enumerate(schemas)
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    chat = {"messages": [{"role": "user", "content": "Go."}], "tools": tools}
    return template.render(validated(Conversation, chat), {})


def lost_words(template, name):
    """The words of a schema that the prompt lacks, or has fewer times than the schema."""
    words = [*re.findall(r"w_\w+", json.dumps(SCHEMAS[name])), "w_does"]
    prompt = prompt_with(template, SCHEMAS[name])
    return sorted({word for word in words if prompt.count(word) < words.count(word)})
