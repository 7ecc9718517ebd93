"""Gives each simulated worker the KV tiers that the hardware profile describes."""

from collections.abc import Callable

from ...workers.cache.tiers.meter import Speed
from ...workers.cache.tiers.peer import PeerTier
from ...workers.common.protocol.events import Rates
from ...workers.engine.scheduler.scheduler import Scheduler
from .profile import Profile
from .tiers import ModelledDisk, ModelledTiers, TierModel

DISK_LATENCY_S = 0.001
LINK_LATENCY_S = 0.001


class Storage:
    """The host memory, disks and links of a simulated fleet."""

    def __init__(self, profile: Profile, block_size: int, clock: Callable[[], float]) -> None:
        self._profile = profile
        self._block_size = block_size
        self._clock = clock
        host = Speed(0.0, 1e9 * profile.host_gb_per_s)
        link = Speed(LINK_LATENCY_S, 1e9 * profile.link_gb_per_s) if profile.link_gb_per_s else None
        self._model = TierModel(profile.token_bytes, profile.host_cache_tokens, host, link)
        self._peers: dict[str, PeerTier] = {}
        self._workers = 0
        self._disk: ModelledDisk | None = None  # of the latest worker

    def remove(self, worker_id: str) -> None:
        """Make fetches from a worker that has stopped fail."""
        self._peers.pop(worker_id, None)

    def equip(self, worker_id: str, scheduler: Scheduler, rates: Rates) -> None:
        """Give a worker its tiers. Each run of `workers_per_disk` workers shares one disk."""
        profile = self._profile
        if profile.disk_cache_tokens and self._workers % profile.workers_per_disk == 0:
            speed = Speed(DISK_LATENCY_S, 1e9 * profile.disk_gb_per_s)
            blocks = profile.disk_cache_tokens // self._block_size
            block_bytes = self._block_size * profile.token_bytes
            self._disk = ModelledDisk(blocks, block_bytes, speed, self._clock)
        self._workers += 1
        if profile.host_cache_tokens or self._disk or profile.link_gb_per_s:
            scheduler.tiers = ModelledTiers(
                worker_id, scheduler.cache, self._model, rates, self._clock, self._peers, self._disk
            )
