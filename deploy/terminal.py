"""Text from models, servers, files and clients, made safe to show in a terminal."""

import logging
import re
import sys
from typing import Any

# Control characters other than tab and newline, and lone surrogates, which stand for raw bytes.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def inert(text: str) -> str:
    """Escape the control characters that a terminal would obey.

    The escapes are JSON's, so JSON text keeps its value.
    """
    return _CONTROLS.sub(lambda control: f"\\u{ord(control[0]):04x}", text)


def show(text: str = "", *, end: str = "\n", err: bool = False) -> None:
    """Print a command's output: escaped in a terminal, and unchanged in a pipe or file."""
    stream = sys.stderr if err else sys.stdout
    stream.write((inert(text) if stream.isatty() else text) + end)
    stream.flush()


class InertLogRecord(logging.LogRecord):
    """A log record with escaped text. As the record factory, it covers every library's logs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.exc_info:
            self.exc_text = inert(logging.Formatter().formatException(self.exc_info))

    def getMessage(self) -> str:
        return inert(super().getMessage())
