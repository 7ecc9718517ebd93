"""Where a replica's own log lines go. `prefixserve serve` takes them apart from Ray's."""

import logging
import os
import sys
from contextlib import suppress
from select import PIPE_BUF

PIPE_VARIABLE, LEVEL_VARIABLE = "PREFIXSERVE_LOG_PIPE", "PREFIXSERVE_LOG_LEVEL"

_LONGEST_LINE = 1000  # in characters, so that a line is within PIPE_BUF in any script
_MOST_TRACEBACK_LINES = 200


def printable(text: str) -> str:
    """`text` on one line, with each character that a terminal might obey written as an escape."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class _PlainText(logging.Formatter):
    """Messages and exceptions quote clients and models, whose text must not pass for a log line.

    So a message is one escaped line of bounded length, and a traceback's lines are indented.
    """

    def format(self, record: logging.LogRecord) -> str:
        record.message = record.getMessage()
        lines = [self.formatMessage(record)]
        if record.exc_info:
            traceback = self.formatException(record.exc_info).split("\n")
            if len(traceback) > _MOST_TRACEBACK_LINES:
                half = _MOST_TRACEBACK_LINES // 2
                traceback[half:-half] = ["..."]
            lines += [f"  {line}" for line in traceback]
        return "\n".join(map(_bounded, lines))


def _bounded(line: str) -> str:
    line = printable(line[: _LONGEST_LINE + 1])
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..."


class _Pipe(logging.Handler):
    """Drops a line rather than wait for a reader that has stalled.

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
    if logging.lastResort:  # it has the libraries' lines, and ours too where there is no pipe
        logging.lastResort.setFormatter(_PlainText())
    if path := os.environ.get(PIPE_VARIABLE):
        handler = _Pipe(path)
        handler.setFormatter(_PlainText("prefixserve: %(message)s"))
        _route(logging.getLogger("prefixserve"), handler, os.environ[LEVEL_VARIABLE])


def show_bare(logger: logging.Logger) -> None:
    """Its lines go to standard output as they are, whatever the level."""
    path = os.environ.get(PIPE_VARIABLE)
    _route(logger, _Pipe(path) if path else logging.StreamHandler(sys.stdout), "INFO")


def _route(logger: logging.Logger, handler: logging.Handler, level: str) -> None:
    logger.setLevel(level)
    logger.handlers, logger.propagate = [handler], False
