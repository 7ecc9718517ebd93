"""Parses JSON that a client or a model wrote."""

import re
from typing import Any

import orjson

_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def read_json(data: bytes) -> Any:
    """Parses JSON, and replaces lone surrogates with U+FFFD.

    JavaScript leaves those when it cuts a string. Raises `orjson.JSONDecodeError`, also for NaN,
    infinities and invalid UTF-8.
    """
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        # With escaped backslashes spelled out, each one that is left starts an escape.
        mended, count = _LONE_SURROGATE.subn(rb"\\ufffd", data.replace(rb"\\", rb"\u005c"))
        if not count:
            raise
    return orjson.loads(mended)
