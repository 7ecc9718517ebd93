"""Brings a router and its workers back to one version after a model's files have changed."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from ...configs.settings import ModelSettings
from ...workers.common.protocol.version import FrontendVersion
from ...workers.models.checkpoint import Checkpoint
from .generators import GeneratorDispatcher

if TYPE_CHECKING:
    from ..frontend.model import GeneratingModel

logger = logging.getLogger(__name__)

POLL_S = 0.5  # the time between two comparisons of versions
RETRY_S = 5.0  # the pause after the model's files have been read


class FrontendReloader:
    """Resolves a difference in tokenizer or config between a router and some of its workers.

    Whichever side read the files earlier is out of date. An outdated router reloads its front end.
    An outdated worker is asked to retire, so that Serve replaces it. Neither happens in a rolling
    deploy to other files, where each side's own files still hold what it loaded.
    """

    def __init__(
        self,
        settings: ModelSettings,
        dispatcher: GeneratorDispatcher,
        install: Callable[["GeneratingModel"], None],
        retire_outdated: Callable[[FrontendVersion], Awaitable[object]],
    ) -> None:
        self._settings = settings
        self._dispatcher = dispatcher
        self._install = install
        self._retire_outdated = retire_outdated

    async def run(self) -> None:
        """Compare the versions for ever, and reconcile them whenever they differ."""
        while True:
            await asyncio.sleep(POLL_S)
            worker_infos = [worker.address.worker_info for worker in self._dispatcher.connections()]
            if all(worker_info.matches(self._dispatcher.frontend) for worker_info in worker_infos):
                continue
            try:
                await self.reconcile()
            except Exception as error:  # the files may be half written
                logger.warning("Could not read %s again: %s", self._settings.name, error)
            await asyncio.sleep(RETRY_S)

    async def reconcile(self) -> None:
        """Read the model's files, and replace whichever side does not match them."""
        # Imported late, so that the process that builds the application loads no transformers.
        from ..frontend.model import GeneratingModel

        dispatcher = self._dispatcher
        stored = await asyncio.to_thread(
            lambda: Checkpoint.of(self._settings, weights=False).frontend_version
        )
        versions = (worker.address.worker_info.version for worker in dispatcher.fleet.ready)
        workers: Counter[FrontendVersion | None] = Counter(
            version.frontend for version in versions if version
        )
        # The router follows the files only once as many workers have the new version as the old.
        # Otherwise one restarted worker would make all the others restart.
        if stored != dispatcher.frontend and workers[stored] >= workers[dispatcher.frontend]:
            model = await asyncio.to_thread(GeneratingModel, self._settings, dispatcher)
            self._install(model)
            dispatcher.use_frontend(model.version)
            logger.warning(
                "The files of %s have changed; it now has %s.", model.name, model.version
            )
        if stored == dispatcher.frontend:
            await self._retire_outdated(stored)
