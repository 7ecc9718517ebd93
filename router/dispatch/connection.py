"""A router's end of its link to one worker."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Self

from ...workers.protocol.events import Load, Stats
from ...workers.transport import link
from .request_state import RequestState

SILENT_BEATS = 10  # missed in a row, after which the worker counts as frozen


class Connection:
    load: Load
    stats: Stats

    def __init__(
        self, address: link.Address, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.address = address
        self.id = address.worker_id
        self.state = "joining"
        self.requests: dict[str, RequestState] = {}  # by attempt, oldest first
        self.snapshot_due = False
        self._reader, self._writer = reader, writer
        self._missed_beats = 0

    @classmethod
    async def open(cls, address: link.Address) -> Self:
        """Raises EOFError or OSError if the worker is gone or unwell."""
        async with asyncio.timeout(link.HANDSHAKE_TIMEOUT_S):
            reader, writer = await asyncio.open_connection(address.host, address.port, limit=2**20)
        try:
            writer.write(address.router_secret)
            await link.expect_secret(reader, address.worker_secret)
        except BaseException:
            writer.close()
            raise
        return cls(address, reader, writer)

    def send(self, message: link.Submit | link.Cancel | link.AskSnapshot) -> None:
        if not self._writer.is_closing():
            self._writer.write(link.encode(message))

    async def follow(self, take: Callable[[Self, link.Update], None]) -> None:
        """Return when the worker has hung up, died or fallen silent."""
        watchdog = asyncio.create_task(self._watch())
        try:
            with suppress(EOFError, OSError):
                while True:
                    update = await link.receive(self._reader)
                    self._missed_beats = 0
                    if update.report:
                        self.load, self.stats = update.report.load, update.stats
                        self.state = "draining" if update.draining else "ready"
                    take(self, update)
        finally:
            watchdog.cancel()
            self._writer.transport.abort()

    async def _watch(self) -> None:
        # Beats are counted, not timed, so a router that was itself held up blames nobody.
        while self._missed_beats < SILENT_BEATS:
            await asyncio.sleep(link.HEARTBEAT_S)
            self._missed_beats += 1
        self._writer.transport.abort()

    def describe(self) -> dict[str, Any]:
        address, load, capacity = self.address, self.load, self.address.card.capacity
        identity = address.card.worker_identity
        return {
            "id": self.id,
            "pid": address.pid,
            "node": address.node,
            "state": self.state,
            "backend": address.card.backend,
            "identity": identity and identity.describe(),
            "requests_running": load.running,
            "requests_waiting": load.waiting,
            "prefill_tokens": load.prefill_tokens,
            "blocks_used": load.blocks_used,
            "blocks_total": load.blocks_total,
            "block_size": capacity.block_size,
            "max_step_tokens": capacity.step_tokens,
            "max_running_sequences": capacity.sequences,
            "rates": asdict(load.rates),
        }
