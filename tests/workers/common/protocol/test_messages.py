"""Run this file as a script to record the shape of a new version."""

import sys
from pathlib import Path

from msgspec import NODEFAULT, inspect

from prefixserve.workers.common.protocol import messages, peers

RECORD = Path(__file__).with_name("shape.txt")


def spell(kind, classes):
    """A type in words. Each class with fields is spelled out in `classes`."""
    if hasattr(kind, "fields"):
        omits = getattr(getattr(kind.cls, "__struct_config__", None), "omit_defaults", False)
        fields = [
            f"  {field.encode_name}: {spell(field.type, classes)}"
            + (f" = {field.default!r}" if omits and field.default is not NODEFAULT else "")
            for field in kind.fields
        ]
        by_position = isinstance(kind, inspect.NamedTupleType)
        classes[kind.cls.__name__] = fields if by_position else sorted(fields)
        return kind.cls.__name__
    if isinstance(kind, inspect.CustomType):
        return kind.cls.__name__
    if isinstance(kind, inspect.LiteralType):
        return repr(kind.values)
    parts = [getattr(kind, name, None) for name in ("item_type", "key_type", "value_type")]
    parts += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
    inner = ", ".join(spell(part, classes) for part in parts if part)
    return type(kind).__name__.removesuffix("Type") + (f"[{inner}]" if inner else "")


def shape():
    classes = {}
    for module in (messages, peers):
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == module.__name__:
                spell(inspect.type_info(value), classes)
    lines = [line for name in sorted(classes) for line in (name, *classes[name])]
    return [f"version {messages.VERSION}", *lines]


def test_no_message_changes_without_a_new_version():
    advice = f"Raise messages.VERSION, then record the new shape: python {__file__}"
    assert shape() == RECORD.read_text().splitlines(), advice


def test_a_handshake_has_the_same_shape_in_every_version():
    assert messages.Handshake == tuple[int, str, bytes]


if __name__ == "__main__":
    if RECORD.exists() and RECORD.read_text().splitlines()[0] == shape()[0]:
        sys.exit(f"Version {messages.VERSION} is recorded already; raise messages.VERSION first.")
    RECORD.write_text("\n".join(shape()) + "\n")
