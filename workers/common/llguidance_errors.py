"""Rewords those of llguidance's errors that advise a setting, which no request can set."""

import re

_REWORDED = {
    r"oneOf constraints are not supported\. Enable 'coerce_one_of'[^\n]*?anyOf": (
        "oneOf is supported only where no value can match two of its schemas, and anyOf always is"
    ),
    r"lexer precomputation failed; either increase limits\.\w+ or disable limits\.\w+": (
        "its patterns are too complex"
    ),
}


def without_advice(error: str) -> str:
    for advice, wording in _REWORDED.items():
        error = re.sub(advice, wording, error)
    return error
