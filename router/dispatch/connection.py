"""A router's end of its link to one worker."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, ClassVar, Self

from ...workers.common.protocol.control import ControlStatus
from ...workers.common.protocol.encoding import EncoderStatus
from ...workers.common.protocol.events import Load, Stats, TierRate, TierStats
from ...workers.common.protocol.hashing import WorkerIdentity
from ...workers.common.protocol.messages import (
    Address,
    Command,
    EncoderUpdate,
    GeneratorAddress,
    GeneratorUpdate,
)
from ...workers.common.transport import link
from ...workers.common.transport.codec import unpack

SILENT_BEATS = 10  # a worker that misses this many heartbeats in a row counts as frozen


class Connection(ABC):
    """The link to one worker, with that worker's latest state and this router's requests there."""

    address_type: ClassVar[type[Address]]
    update_type: ClassVar[type]

    def __init__(
        self, address: Address, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.address = address
        self.id = address.worker_id
        self.draining = False
        # The id of the attempt that the worker runs in quarantine. It is empty between two such
        # attempts, and None if the worker is not in quarantine.
        self.quarantined: str | None = None
        self.crash: str | None = None  # a digest of its engine's exception, if it reported one
        self.requests: dict[str, Any] = {}  # the requests there by attempt id, oldest first
        self._reader = reader
        self._writer = writer
        self._missed_beats = 0

    @classmethod
    async def open(cls, address: Address) -> Self:
        """Connect to a worker. Raises EOFError or OSError if it is gone or unhealthy."""
        secrets = address.router_secret, address.worker_secret
        return cls(address, *await link.connect(address.host, address.port, *secrets))

    def send(self, command: Command) -> None:
        """Queue a command for the worker. It is dropped if the link is closing."""
        if not self._writer.is_closing():
            self._writer.write(link.frame(command))

    async def read_updates(self, on_update: Callable[[Self, Any], None]) -> None:
        """Pass each update to `on_update`, until the worker hangs up, dies or falls silent."""
        watchdog = asyncio.create_task(self._watch_heartbeats())
        try:
            with suppress(EOFError, OSError):
                while True:
                    update = unpack(await link.read_frame(self._reader), self.update_type)
                    self._missed_beats = 0
                    self._record(update)
                    on_update(self, update)
        finally:
            watchdog.cancel()
            self._writer.transport.abort()

    def describe(self) -> dict[str, Any]:
        """Return the worker's entry in `GET /workers`."""
        state = "draining" if self.draining else "ready"
        return {"id": self.id, "pid": self.address.pid, "node": self.address.node, "state": state}

    @abstractmethod
    def _record(self, update: Any) -> None:
        """Keep what an update says about the worker itself."""

    async def _watch_heartbeats(self) -> None:
        """Close the link once the worker has been silent for too long."""
        # Heartbeats are counted and not timed, so that a pause of the router's own event loop is
        # not taken for the worker's silence.
        while self._missed_beats < SILENT_BEATS:
            await asyncio.sleep(link.HEARTBEAT_S)
            self._missed_beats += 1
        self._writer.transport.abort()


class GeneratorConnection(Connection):
    """The link to a worker of a generating model."""

    address_type = GeneratorAddress
    update_type = GeneratorUpdate
    address: GeneratorAddress
    load: Load
    stats: Stats
    prefills_only = False
    handed_over = False  # whether the router has acted on the worker's drain
    warming = False  # whether it is fetching hot prefixes, before it takes traffic
    control: ControlStatus | None = None
    # Workers that started with one identity can exchange KV. Each block's hash names its weights.
    first_identity: WorkerIdentity | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the worker is not in the middle of a pause, a sleep or a weight update."""
        return self.control is None or self.control.settled

    def describe(self) -> dict[str, Any]:
        info = self.address.worker_info
        load = self.load
        capacity = info.capacity
        identity = info.worker_identity
        return super().describe() | {
            "role": "prefill" if self.prefills_only else "generate",
            "warming": self.warming,
            "backend": info.backend,
            "version": info.version and info.version.id,
            "weight_version": info.weight_version or None,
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
                tier: self._describe_tier(tier, rate) for tier, rate in load.tier_rates.items()
            },
        }

    def _describe_tier(self, tier: str, rate: TierRate) -> dict[str, Any]:
        rates = {
            "latency_s": rate.latency_s,
            "token_s": rate.token_s,
            "token_bytes": rate.token_bytes,
        }
        return asdict(self.stats.tiers.get(tier, TierStats())) | {"rates": rates}

    def _record(self, update: GeneratorUpdate) -> None:
        self.crash = update.crash or self.crash
        if update.warm:
            self.warming = False
        if update.control:
            self.control = update.control
            self.first_identity = self.first_identity or self.address.worker_info.worker_identity
            self.address = replace(self.address, worker_info=update.control.worker_info)
        if update.report and update.stats:
            self.load = update.report.load
            self.stats = update.stats
            self.draining = update.draining
            self.quarantined = update.quarantined


class PrefillConnection(GeneratorConnection):
    """The link to a prefill worker, which is an ordinary worker that routers send only prompts."""

    prefills_only = True


class EncoderConnection(Connection):
    """The link to a worker of an embedding or rerank model."""

    address_type = Address
    update_type = EncoderUpdate
    status: EncoderStatus

    def describe(self) -> dict[str, Any]:
        return super().describe() | asdict(self.status)

    def _record(self, update: EncoderUpdate) -> None:
        self.status = update.status
        self.draining = update.draining
        self.quarantined = update.quarantined
