"""Stops a chat template that runs too long, or for a client that has left.

Some templates search the history for each of its messages, so their time grows with its square.
Jinja cannot be interrupted, so every loop is made to report here.
"""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from jinja2 import Environment, pass_context
from jinja2.defaults import DEFAULT_TESTS

from ....workers.common.executors import raise_if_cancelled

# Inserted before the `%}` of each `for` tag, so it ends that tag and leaves its own last one open.
_REPORT = "%}{% if 0 is in_time %}{% endif "

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class TooSlow(Exception):
    """A template has used up its CPU time."""


@cache
def with_time_checks(source: str) -> str:
    """Returns the source with a time check at the start of each loop's body.

    It renders the same.
    """
    source = re.sub("\r\n?", "\n", source)  # as the lexer does
    parts = []
    tag = ""  # the first name in the current block tag
    position = 0
    for _, kind, text in Environment(keep_trailing_newline=True).lex(source):
        # The lexer omits the white space that a tag strips, so search for each token.
        end = source.index(text, position) + len(text)
        if kind == "block_begin":
            tag = ""
        elif kind == "name":
            tag = tag or text
        elif kind == "block_end" and tag == "for":
            parts.append(_REPORT)
        parts.append(source[position:end])
        position = end
    return "".join(parts)


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Makes a template's time checks raise `TooSlow` after this much CPU time."""
    token = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


@pass_context  # or Jinja would fold it into a constant
def _in_time(*_: object) -> bool:
    raise_if_cancelled()
    if time.thread_time() > _deadline.get():
        raise TooSlow
    return True


DEFAULT_TESTS["in_time"] = _in_time  # transformers makes the environment, and takes no tests
