"""Keeps all the requests of one API call on one version of their model."""

from ...workers.protocol.card import WorkerCard
from ...workers.protocol.hashing import WorkerIdentity
from ...workers.protocol.version import FrontendVersion


class VersionPin:
    """The tokenizer and config are fixed from the start, since the router has used them.

    The rest, which is a worker's identity, is fixed by the first worker that takes a request. It
    comes free again if every request leaves its worker before giving any output.
    """

    def __init__(self, frontend: FrontendVersion | None = None) -> None:
        self.frontend = frontend  # None if no front end has made the requests
        self.identity: WorkerIdentity | None = None
        self._holders: set[str] = set()

    def allows(self, card: WorkerCard) -> bool:
        return card.matches(self.frontend) and self.identity in (None, card.worker_identity)

    def hold(self, request_id: str, card: WorkerCard) -> None:
        self._holders.add(request_id)
        self.identity = card.worker_identity

    def release(self, request_id: str) -> None:
        self._holders.discard(request_id)
        if not self._holders:
            self.identity = None
