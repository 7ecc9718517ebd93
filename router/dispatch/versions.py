"""Keeps track of the versions of a model that a router and its workers have."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import replace

from ...workers.common.protocol.version import FrontendVersion
from ...workers.common.protocol.worker_info import WorkerInfo
from .connection import GeneratorConnection

logger = logging.getLogger(__name__)


class FleetVersions:
    """The router's tokenizer and config, and a description of the workers of each such version.

    There are several versions only during a deploy, or after the model's files have changed.
    """

    def __init__(self) -> None:
        self.frontend: FrontendVersion | None = None  # the version that tokenizes new requests
        # An entry stays when its workers are lost.
        self._worker_infos: dict[FrontendVersion | None, WorkerInfo] = {}
        self._changed = asyncio.Event()

    def use_frontend(self, frontend: FrontendVersion) -> None:
        self.frontend = frontend
        self._changed.set()

    def is_outdated(self, frontend: FrontendVersion | None) -> bool:
        """Return whether the router has gone on from this version to another."""
        return None not in (frontend, self.frontend) and frontend != self.frontend

    def worker_info(self, frontend: FrontendVersion | None) -> WorkerInfo | None:
        """Describe the workers of a version, if one of them has ever connected."""
        return next((each for each in self._worker_infos.values() if each.matches(frontend)), None)

    async def wait_for(self, frontend: FrontendVersion | None) -> WorkerInfo | None:
        """Wait for a version's first worker, or return None once that version is outdated."""
        while not (worker_info := self.worker_info(frontend)):
            if self.is_outdated(frontend):
                return None
            self._changed.clear()
            await self._changed.wait()
        return worker_info

    def record(self, new: WorkerInfo, connected: Iterable[WorkerInfo], weights_id: str) -> None:
        """Update the description of one version's workers, when one of them joins or changes.

        Requests are sized for the smallest worker, so that any worker can take them over. Their
        blocks are hashed as the newest worker hashes them, since a deploy replaces the others with
        its like. `weights_id` names the weights that all workers should have.
        """
        frontend = new.version.frontend if new.version else None
        known = self._worker_infos.get(frontend)
        if known and known.weights_id == weights_id != new.weights_id:
            new = known  # The worker has started late, and has yet to load the updated weights.
        capacities = [each.capacity for each in connected if each.matches(frontend)]
        smallest = min(capacities, key=lambda capacity: (capacity.blocks, capacity.states))
        self._worker_infos[frontend] = replace(new, capacity=smallest)
        self._changed.set()

    def warn_if_unlike(
        self, new: GeneratorConnection, others: Iterable[GeneratorConnection]
    ) -> None:
        """Log a warning if a new worker's version differs from the router's or another worker's."""
        worker_info = new.address.worker_info
        if worker_info.version and not worker_info.matches(self.frontend):
            logger.warning(
                "Worker %s has %s, but this router has %s, and so sends it no requests.",
                new.id,
                worker_info.version.frontend,
                self.frontend,
            )
        ours = new.first_identity or worker_info.worker_identity
        for worker in others:
            theirs = worker.first_identity or worker.address.worker_info.worker_identity
            if ours and theirs and ours != theirs:
                logger.warning(
                    "Worker %s differs from worker %s: %s. An answer may depend on which one "
                    "gives it, and neither can finish an answer that the other began.",
                    new.id,
                    worker.id,
                    "; ".join(ours.differences(theirs)),
                )
                return
