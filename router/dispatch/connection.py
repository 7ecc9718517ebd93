"""A router's end of its link to one worker."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, ClassVar, Self

from ...workers.common.protocol.encoding import EncoderStatus
from ...workers.common.protocol.events import Load, Stats, TierStats
from ...workers.common.protocol.messages import (
    Address,
    Command,
    EncoderUpdate,
    GeneratorAddress,
    GeneratorUpdate,
)
from ...workers.common.transport import link
from ...workers.common.transport.codec import unpack

SILENT_BEATS = 10  # missed in a row, after which the worker counts as frozen


class Connection(ABC):
    address_type: ClassVar[type[Address]]
    update_type: ClassVar[type]

    def __init__(
        self, address: Address, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.address = address
        self.id = address.worker_id
        self.draining = False
        self.trial: str | None = None  # the request that runs alone there; empty between two
        self.crash: str | None = None  # a digest of its engine's exception, if it reported one
        self.requests: dict[str, Any] = {}  # their states by attempt, oldest first
        self._reader, self._writer = reader, writer
        self._missed_beats = 0

    @classmethod
    async def open(cls, address: Address) -> Self:
        """Raises EOFError or OSError if the worker is gone or unwell."""
        secrets = address.router_secret, address.worker_secret
        return cls(address, *await link.connect(address.host, address.port, *secrets))

    def send(self, command: Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(link.frame(command))

    async def follow(self, take: Callable[[Self, Any], None]) -> None:
        """Return when the worker has hung up, died or fallen silent."""
        watchdog = asyncio.create_task(self._watch())
        try:
            with suppress(EOFError, OSError):
                while True:
                    update = unpack(await link.read_frame(self._reader), self.update_type)
                    self._missed_beats = 0
                    self._note(update)
                    take(self, update)
        finally:
            watchdog.cancel()
            self._writer.transport.abort()

    def describe(self) -> dict[str, Any]:
        """Its entry in /workers."""
        state = "draining" if self.draining else "ready"
        return {"id": self.id, "pid": self.address.pid, "node": self.address.node, "state": state}

    @abstractmethod
    def _note(self, update: Any) -> None:
        """Keep what the update says of the worker itself."""

    async def _watch(self) -> None:
        # Beats are counted, not timed, so a router that was itself held up blames nobody.
        while self._missed_beats < SILENT_BEATS:
            await asyncio.sleep(link.HEARTBEAT_S)
            self._missed_beats += 1
        self._writer.transport.abort()


class GeneratorConnection(Connection):
    address_type, update_type = GeneratorAddress, GeneratorUpdate
    address: GeneratorAddress
    load: Load
    stats: Stats
    prefills_only = False
    handed_over = False

    def describe(self) -> dict[str, Any]:
        address, load, capacity = self.address, self.load, self.address.worker_info.capacity
        identity = address.worker_info.worker_identity
        return super().describe() | {
            "role": "prefill" if self.prefills_only else "generate",
            "backend": address.worker_info.backend,
            "version": address.worker_info.version and address.worker_info.version.id,
            "identity": identity and identity.describe(),
            "requests_running": load.running,
            "requests_waiting": load.waiting,
            "prefill_tokens": load.prefill_tokens,
            "blocks_used": load.blocks_used,
            "blocks_total": load.blocks_total,
            "block_size": capacity.block_size,
            "context_tokens": capacity.context_tokens,
            "cache_tokens": capacity.blocks * capacity.block_size // len(capacity.windows),
            "max_step_tokens": capacity.step_tokens,
            "max_running_sequences": capacity.sequences,
            "rates": asdict(load.rates),
            "tiers": {
                tier: asdict(self.stats.tiers.get(tier, TierStats())) | {"rates": asdict(rate)}
                for tier, rate in load.tier_rates.items()
            },
        }

    def _note(self, update: GeneratorUpdate) -> None:
        self.crash = update.crash or self.crash
        if update.report and update.stats:
            self.load, self.stats, self.draining = update.report.load, update.stats, update.draining
            self.trial = update.trial


class PrefillConnection(GeneratorConnection):
    """The worker is like any other. Only the routers treat it differently."""

    prefills_only = True


class EncoderConnection(Connection):
    address_type, update_type = Address, EncoderUpdate
    status: EncoderStatus

    def describe(self) -> dict[str, Any]:
        return super().describe() | asdict(self.status)

    def _note(self, update: EncoderUpdate) -> None:
        self.status, self.draining, self.trial = update.status, update.draining, update.trial
