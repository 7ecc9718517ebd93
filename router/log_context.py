"""What the log and a trace may know of the request being served: no prompt, and no answer."""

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
    name: str
    start: float  # of `time.monotonic`
    end: float
    attributes: dict[str, Any]


@dataclass(slots=True)
class LogContext:
    route: str = ""
    chosen_id: str = ""  # the client's, which other requests may have too
    own_id: str = field(default_factory=lambda: secrets.token_hex(16))
    began: float = field(default_factory=time.monotonic)
    model: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    generations: int = 0  # each logs a line of its own
    phases: list[Phase] | None = None  # None unless it is traced

    @property
    def id(self) -> str:
        return self.chosen_id or self.own_id

    def log(self, **fields: Any) -> None:
        line = {"time": round(time.time(), 3), "id": self.own_id, "request_id": self.id}
        line |= {"route": self.route} | fields
        request_log.info(_to_json({name: _bounded(value) for name, value in line.items()}))


def _bounded(value: object) -> object:
    if not isinstance(value, str):
        return value
    return value.encode(errors="replace")[:_LONGEST_FIELD_BYTES].decode(errors="ignore")


_current: ContextVar[LogContext] = ContextVar("log_context")
follow = _current.set


def current_log_context() -> LogContext:
    """A request that came by no route gets a blank one."""
    return _current.get(None) or LogContext()


def outcome_of(status: int) -> str:
    return _FAILURES.get(status) or (
        "ok" if status < 400 else "invalid" if status < 500 else "error"
    )
