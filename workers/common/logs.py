"""Sends a replica's log lines to a pipe, where `prefixserve serve` reads them apart from Ray's."""

import logging
import os
import sys
from contextlib import suppress
from select import PIPE_BUF

PIPE_VARIABLE = "PREFIXSERVE_LOG_PIPE"
LEVEL_VARIABLE = "PREFIXSERVE_LOG_LEVEL"

# This many characters fit in PIPE_BUF bytes, even if each takes four bytes of UTF-8.
_LONGEST_LINE = 1000
_MAX_TRACEBACK_LINES = 200


def printable(text: str) -> str:
    """Return `text` on one line, with each character that a terminal might obey escaped."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _PlainText(logging.Formatter):
    """Formats a message as one escaped line of bounded length, and indents a traceback.

    Messages and exceptions quote clients and models, whose text must not pass for a log line.
    """

    def format(self, record: logging.LogRecord) -> str:
        record.message = record.getMessage()
        lines = [self.formatMessage(record)]
        if record.exc_info:
            traceback = self.formatException(record.exc_info).split("\n")
            if len(traceback) > _MAX_TRACEBACK_LINES:
                half = _MAX_TRACEBACK_LINES // 2
                traceback[half:-half] = ["..."]
            lines += [f"  {line}" for line in traceback]
        return "\n".join(map(_bounded, lines))


def _bounded(line: str) -> str:
    line = printable(line[: _LONGEST_LINE + 1])
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..."


class _Pipe(logging.Handler):
    """Writes to the log pipe, and drops a line rather than wait for a reader that has stalled.

    All replicas write to one pipe. A write of up to PIPE_BUF bytes arrives whole or not at all.
    """

    def __init__(self, path: str) -> None:
        super().__init__()
        self._fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            for line in self.format(record).encode(errors="replace").split(b"\n"):
                os.write(self._fd, line[: PIPE_BUF - 1] + b"\n")


def route_logs() -> None:
    """Escape this process's log lines, and send prefixserve's to the pipe if there is one."""
    if logging.lastResort:  # It handles the libraries' lines, and ours if there is no pipe.
        logging.lastResort.setFormatter(_PlainText())
    if path := os.environ.get(PIPE_VARIABLE):
        handler = _Pipe(path)
        handler.setFormatter(_PlainText("prefixserve: %(message)s"))
        _route(logging.getLogger("prefixserve"), handler, os.environ[LEVEL_VARIABLE])


def show_bare(logger: logging.Logger) -> None:
    """Send a logger's lines to standard output without a prefix, whatever the log level."""
    path = os.environ.get(PIPE_VARIABLE)
    _route(logger, _Pipe(path) if path else logging.StreamHandler(sys.stdout), "INFO")


def _route(logger: logging.Logger, handler: logging.Handler, level: str) -> None:
    logger.setLevel(level)
    logger.handlers = [handler]
    logger.propagate = False
