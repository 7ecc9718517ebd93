"""Asks workers to empty their caches, and waits until each has."""

import asyncio
from collections.abc import Iterable
from uuid import uuid4

from ...workers.common.protocol.errors import Unavailable
from ...workers.common.protocol.messages import Reset
from .connection import Connection

RESET_TIMEOUT_S = 60


class Resets:
    """The cache resets that workers have yet to confirm."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str, str], asyncio.Future[bool]] = {}  # by worker and reset

    async def run(self, workers: Iterable[Connection], tenant: str | None) -> list[str]:
        """Reset these workers' caches, or one tenant's part of them, and return the workers' ids.

        Raises `Unavailable` if a worker is lost or late, since its disk may still hold the blocks.
        """
        reset = Reset(uuid4().hex, tenant)
        loop = asyncio.get_running_loop()
        answers = {}
        for worker in workers:
            answers[worker.id] = self._answers[worker.id, reset.request_id] = loop.create_future()
            worker.send(reset)
        try:
            await asyncio.wait(answers.values(), timeout=RESET_TIMEOUT_S)
        finally:
            for worker_id in answers:
                self._answers.pop((worker_id, reset.request_id), None)
        unconfirmed = [
            worker_id
            for worker_id, answer in answers.items()
            if not (answer.done() and answer.result())
        ]
        if unconfirmed:
            raise Unavailable(
                f"Worker {', '.join(unconfirmed)} did not confirm the reset; try again."
            )
        return list(answers)

    def confirm(self, worker_id: str, reset_id: str) -> None:
        """Record that a worker has finished a reset."""
        if answer := self._answers.pop((worker_id, reset_id), None):
            answer.set_result(True)

    def on_lost(self, worker_id: str) -> None:
        """Fail every reset that a lost worker had not confirmed."""
        for key in [key for key in self._answers if key[0] == worker_id]:
            self._answers.pop(key).set_result(False)
