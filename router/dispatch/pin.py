"""Keeps all the requests of one API call on one version of their model."""

from ...workers.common.protocol.hashing import WorkerIdentity
from ...workers.common.protocol.version import FrontendVersion
from ...workers.common.protocol.worker_info import WorkerInfo


class VersionPin:
    """The tokenizer and config are fixed from the start, since the router has used them.

    The rest, which is a worker's identity, is fixed by the first worker that takes a request. It
    comes free again if every request leaves its worker before giving any output.
    """

    def __init__(self, frontend: FrontendVersion | None = None) -> None:
        self.frontend = frontend  # None if no front end has made the requests
        self.identity: WorkerIdentity | None = None
        self._holders: set[str] = set()

    def allows(self, worker_info: WorkerInfo) -> bool:
        return worker_info.matches(self.frontend) and self.identity in (
            None,
            worker_info.worker_identity,
        )

    def hold(self, request_id: str, worker_info: WorkerInfo) -> None:
        self._holders.add(request_id)
        self.identity = worker_info.worker_identity

    def release(self, request_id: str) -> None:
        self._holders.discard(request_id)
        if not self._holders:
            self.identity = None
