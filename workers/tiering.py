"""Gives an engine the tiers that its settings ask for."""

import math

from ..configs.engine import EngineSettings
from .engine.engine import Engine
from .tiers.folder.folder import Folder
from .tiers.folder.store import FolderStore
from .tiers.moving import Mover
from .tiers.seal import Seal
from .tiers.tiers import Tiers

_GIB = 2**30


def add_tiers(engine: Engine, mover: Mover, settings: EngineSettings) -> None:
    """Before its first request. With none configured, it can still trade pages with peers."""
    store, disk, identity = None, settings.kv_disk, engine.card.worker_identity
    if disk.path and identity:
        limit = math.ceil(disk.gb * _GIB) if disk.gb else None
        folder = Folder(disk.path, limit, disk.lifetime_s, Seal(identity, mover.page_bytes))
        store = FolderStore(folder, mover)
    scheduler, costs, host_bytes = engine.scheduler, engine.costs, int(settings.kv_host_gb * _GIB)
    scheduler.tiers = Tiers(scheduler.cache, mover, lambda: costs.rates, host_bytes, store)
