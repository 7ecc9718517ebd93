"""Where a replica's own log lines go. `prefixserve serve` takes them apart from Ray's."""

import logging
import os
import sys
from contextlib import suppress

PIPE_VARIABLE, LEVEL_VARIABLE = "PREFIXSERVE_LOG_PIPE", "PREFIXSERVE_LOG_LEVEL"


class _Pipe(logging.Handler):
    """Drops a line rather than wait for a reader that has stalled."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            os.write(self._fd, f"{self.format(record)}\n".encode(errors="replace"))


def route_logs() -> None:
    if path := os.environ.get(PIPE_VARIABLE):
        handler = _Pipe(path)
        handler.setFormatter(logging.Formatter("prefixserve: %(message)s"))
        _route(logging.getLogger("prefixserve"), handler, os.environ[LEVEL_VARIABLE])


def show_bare(logger: logging.Logger) -> None:
    """Its lines go to standard output as they are, whatever the level."""
    path = os.environ.get(PIPE_VARIABLE)
    _route(logger, _Pipe(path) if path else logging.StreamHandler(sys.stdout), "INFO")


def _route(logger: logging.Logger, handler: logging.Handler, level: str) -> None:
    logger.setLevel(level)
    logger.handlers, logger.propagate = [handler], False
