"""Asks workers to empty their caches, and waits until each has."""

import asyncio
from collections.abc import Iterable
from uuid import uuid4

from ...workers.common.protocol.errors import Unavailable
from ...workers.common.protocol.messages import Reset
from .connection import Connection

RESET_TIMEOUT_S = 60


class Resets:
    def __init__(self) -> None:
        self._answers: dict[tuple[str, str], asyncio.Future[bool]] = {}  # by worker and reset

    async def run(self, workers: Iterable[Connection], tenant: str | None) -> list[str]:
        """The workers' ids. Raises if one is lost or late, since its disk may be as it was."""
        reset, loop = Reset(uuid4().hex, tenant), asyncio.get_running_loop()
        answers = {}
        for worker in workers:
            answers[worker.id] = self._answers[worker.id, reset.request_id] = loop.create_future()
            worker.send(reset)
        try:
            await asyncio.wait(answers.values(), timeout=RESET_TIMEOUT_S)
        finally:
            for worker_id in answers:
                self._answers.pop((worker_id, reset.request_id), None)
        if unsure := [
            name for name, each in answers.items() if not (each.done() and each.result())
        ]:
            raise Unavailable(f"Worker {', '.join(unsure)} did not confirm the reset; try again.")
        return list(answers)

    def confirm(self, worker_id: str, reset_id: str) -> None:
        if answer := self._answers.pop((worker_id, reset_id), None):
            answer.set_result(True)

    def lost(self, worker_id: str) -> None:
        for key in [key for key in self._answers if key[0] == worker_id]:
            self._answers.pop(key).set_result(False)
