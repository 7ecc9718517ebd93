"""When the manual lets a router give a request up, worked out apart from the router's counts."""

import asyncio
from collections import defaultdict
from typing import NamedTuple

from prefixserve.router.dispatch.generators import GeneratorDispatcher
from prefixserve.workers.common.protocol.errors import Unavailable

PROBATION_TOKENS = 16


class Loss(NamedTuple):
    tokens: int  # that the request had by then
    drained: bool
    alone: bool


class WatchedDispatcher(GeneratorDispatcher):
    """Notes what its links tell it, and changes nothing."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._losses = defaultdict(list)  # by request
        self._no_worker_since = None

    def excuse(self, request):
        """Why the request may end with a 503, if it may."""
        losses, settings = self._losses[request.id], self._failover
        crashes = [loss for loss in losses if not loss.drained]
        if len(crashes) >= 3 and losses[-1].alone:
            # Each loss starts a new probation, so the two before the last may be far apart.
            grown = losses[-1].tokens - crashes[-2].tokens
            if grown < PROBATION_TOKENS * request.n:
                return "after running alone"
        if len(losses) > settings.max_moves:
            return "after max_moves"
        now, since = asyncio.get_running_loop().time(), self._no_worker_since
        if since is not None and now - since >= settings.worker_wait_s - 1e-6:
            return "after worker_wait_s"
        return None

    def heard(self, worker, update):
        for output in update.outputs:  # as from an engine that has stopped
            was_sent_away = worker.trial is not None
            if isinstance(output.error, Unavailable) and not was_sent_away:
                self._note_loss(worker, output.request_id)
        super().heard(worker, update)
        self._note_outage()

    def lost(self, worker):
        for attempt_id in worker.requests:
            self._note_loss(worker, attempt_id)
        self._note_outage()
        super().lost(worker)

    def _note_loss(self, worker, attempt_id):
        if state := worker.requests.get(attempt_id):
            alone = worker.trial == attempt_id and not worker.draining
            self._losses[state.request_id].append(
                Loss(state.transcript.tokens, worker.draining, alone)
            )

    def _note_outage(self):
        if self.fleet.ready:
            self._no_worker_since = None
        elif self._no_worker_since is None:
            self._no_worker_since = asyncio.get_running_loop().time()
