"""Keeps all the requests of one API call on one version of their model."""

from dataclasses import replace

from ...workers.common.protocol.hashing import WorkerIdentity
from ...workers.common.protocol.version import FrontendVersion
from ...workers.common.protocol.worker_info import WorkerInfo


class VersionPin:
    """The version of a model that the requests of one API call must use.

    The tokenizer and config are fixed from the start, since the router has used them. The rest is a
    worker's identity, which the first worker to take a request fixes. The identity is free again if
    every request leaves its worker before giving any output. Only a weight update moves it,
    and the answers then say which weights made which tokens.
    """

    def __init__(self, frontend: FrontendVersion | None = None) -> None:
        self.frontend = frontend  # None if no front end has made the requests
        self.identity: WorkerIdentity | None = None
        self._worker_info: WorkerInfo | None = None  # where `identity` came from
        self._holders: set[str] = set()  # the ids of the requests that fix `identity`

    def allows(self, worker_info: WorkerInfo) -> bool:
        """Return whether a worker has the pinned version."""
        has_identity = self.identity in (None, worker_info.worker_identity)
        return worker_info.matches(self.frontend) and (
            has_identity or self._differs_by_update(worker_info)
        )

    def hold(self, request_id: str, worker_info: WorkerInfo) -> None:
        """Fix the identity to that of the worker to which a request is being sent."""
        self._holders.add(request_id)
        self.identity = worker_info.worker_identity
        self._worker_info = worker_info

    def release(self, request_id: str) -> None:
        """Record that a request has left its worker with no output."""
        self._holders.discard(request_id)
        if not self._holders:
            self.identity = None

    def _differs_by_update(self, other: WorkerInfo) -> bool:
        """Whether a weight update is all that sets a worker apart from the pinned version."""
        pinned = self._worker_info
        theirs = other.worker_identity
        if not (pinned and theirs) or pinned.weights_id == other.weights_id:
            return False
        cache = replace(theirs.cache, model=pinned.identity.model)
        return pinned.source == other.source and replace(theirs, cache=cache) == self.identity
