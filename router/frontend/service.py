"""What the front end needs of the workers behind it. Failures are `RequestError`s."""

from collections.abc import AsyncIterator
from typing import Protocol

from ...workers.common.protocol.outputs import Output
from ...workers.common.protocol.requests import Request
from ...workers.common.protocol.version import FrontendVersion
from ...workers.common.protocol.worker_info import WorkerInfo


class Stream(Protocol):
    """One request's outputs, through any failover. Only the first output has a `prefill`."""

    worker_id: str

    def __aiter__(self) -> AsyncIterator[Output]:
        """Ends after the finished output. An error is raised, never yielded."""

    def close(self) -> None:
        """Stop the work and free what it holds. Safe to call at any time, and twice."""


class Generator(Protocol):
    """The workers as one API call uses them. One version of the model runs all its requests."""

    async def worker_info(self) -> WorkerInfo: ...

    async def generate(self, request: Request, timeout_s: float | None) -> Stream:
        """Return when a worker has accepted the request, so a refusal precedes every byte."""


class Workers(Protocol):
    """The workers of one generating model."""

    def session(self, frontend: FrontendVersion) -> Generator:
        """Its requests go only to workers that have this tokenizer and config."""
