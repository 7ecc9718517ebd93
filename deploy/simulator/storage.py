"""Gives simulated workers their tiers: the real ones, over copies that only take time."""

from collections.abc import Callable

from ...workers.cache.tiers.meter import Speed
from ...workers.cache.tiers.tiers import Tiers
from ...workers.common.protocol.events import Rates
from ...workers.engine.scheduler.scheduler import Scheduler
from .profile import Profile
from .tiers import ModelledDisk, ModelledTiers, TierModel

DISK_LATENCY_S = LINK_LATENCY_S = 0.001


class Storage:
    def __init__(self, profile: Profile, block_size: int, clock: Callable[[], float]) -> None:
        self._profile, self._block_size, self._clock = profile, block_size, clock
        host, link = Speed(0.0, 1e9 * profile.host_gb_per_s), None
        if profile.link_gb_per_s:
            link = Speed(LINK_LATENCY_S, 1e9 * profile.link_gb_per_s)
        self._model = TierModel(profile.token_bytes, profile.host_cache_tokens, host, link)
        self._peers: dict[str, Tiers] = {}
        self._disk: ModelledDisk | None = None

    def equip(self, worker_id: str, scheduler: Scheduler, rates: Rates) -> None:
        """Neighbours share a disk."""
        profile, size = self._profile, self._block_size
        if profile.disk_cache_tokens and len(self._peers) % profile.workers_per_disk == 0:
            speed = Speed(DISK_LATENCY_S, 1e9 * profile.disk_gb_per_s)
            blocks = profile.disk_cache_tokens // size
            self._disk = ModelledDisk(blocks, size * profile.token_bytes, speed, self._clock)
        if profile.host_cache_tokens or self._disk or profile.link_gb_per_s:
            scheduler.tiers = self._peers[worker_id] = ModelledTiers(
                scheduler.cache, self._model, rates, self._clock, self._peers, self._disk
            )
