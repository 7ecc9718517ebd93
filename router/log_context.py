"""What logs and traces may hold about the current request: never a prompt or an answer."""

import json
import logging
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

request_log = logging.getLogger("prefixserve.requests")

_LONGEST_FIELD_BYTES = 272  # keeps a line within one atomic write to a pipe
_to_json = json.JSONEncoder(separators=(",", ":")).encode  # writes only printable ASCII
_FAILURES = {429: "overloaded", 503: "unavailable", 408: "timeout", 499: "cancelled"}


class Phase(NamedTuple):
    """A timed part of a request, such as its prefill, which becomes a span of its trace."""

    name: str
    start: float  # by `time.monotonic`
    end: float
    attributes: dict[str, Any]


@dataclass(slots=True)
class LogContext:
    """What the route and the dispatcher record about one HTTP request while it is served."""

    route: str = ""
    chosen_id: str = ""  # the id that the client chose, which need not be unique
    # The id that the server made, which is unique.
    own_id: str = field(default_factory=lambda: secrets.token_hex(16))
    began: float = field(default_factory=time.monotonic)
    model: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    generations: int = 0  # how many have ended; each of them logs a line of its own
    phases: list[Phase] | None = None  # None unless the request is traced

    @property
    def id(self) -> str:
        """The id that the client sees."""
        return self.chosen_id or self.own_id

    def log(self, **fields: Any) -> None:
        """Write one JSON line to the request log, with the request's ids and these fields."""
        line = {"time": round(time.time(), 3), "id": self.own_id, "request_id": self.id}
        line |= {"route": self.route} | fields
        request_log.info(_to_json({name: _bounded(value) for name, value in line.items()}))


def _bounded(value: object) -> object:
    """Cut a string to the longest that a field of the log may be."""
    if not isinstance(value, str):
        return value
    return value.encode(errors="replace")[:_LONGEST_FIELD_BYTES].decode(errors="ignore")


_current: ContextVar[LogContext] = ContextVar("log_context")
set_log_context = _current.set  # makes a context current for this task and the tasks that it starts


def current_log_context() -> LogContext:
    """Return the current request's context, or a blank one outside any HTTP request."""
    return _current.get(None) or LogContext()


def outcome_of(status: int) -> str:
    """Return the request log's word for an HTTP status."""
    if status in _FAILURES:
        return _FAILURES[status]
    if status < 400:
        return "ok"
    return "invalid" if status < 500 else "error"
