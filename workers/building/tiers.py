"""Gives an engine the KV tiers that its settings ask for."""

from collections.abc import Callable

from ...configs.engine import EngineSettings
from ..cache.tiers.copying import Copier
from ..cache.tiers.disk.store import build_disk_tier
from ..cache.tiers.host import build_host_tier
from ..cache.tiers.tier import Tier
from ..cache.tiers.tier_set import TierSet
from ..cache.tiers.tiers import Tiers
from ..common.protocol.hashing import WorkerIdentity
from ..engine.engine import Engine

TierBuilder = Callable[[TierSet, EngineSettings, WorkerIdentity | None], Tier | None]
"""Builds one tier, or returns None if the settings leave it off."""

# Nearest first. A worker adds the peer tier after these, once it is listening for peers.
TIER_BUILDERS: list[TierBuilder] = [
    build_host_tier,
    build_disk_tier,
]


def add_tiers(engine: Engine, copier: Copier, settings: EngineSettings) -> None:
    """Give an engine its tiers. Call this before its first request."""
    costs = engine.costs
    tiers = Tiers(engine.scheduler.cache, copier, lambda: costs.rates)
    for build in TIER_BUILDERS:
        if tier := build(tiers.tier_set, settings, engine.worker_info.worker_identity):
            tiers.add(tier)
    engine.scheduler.tiers = tiers
