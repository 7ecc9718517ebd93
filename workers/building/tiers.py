"""Gives an engine the tiers that its settings ask for."""

import math

from ...configs.engine import EngineSettings
from ..cache.tiers.checksum import PageChecksum
from ..cache.tiers.copying import Copier
from ..cache.tiers.disk.folder import Folder
from ..cache.tiers.disk.store import FolderStore
from ..cache.tiers.tiers import Tiers
from ..engine.engine import Engine

_GIB = 2**30


def add_tiers(engine: Engine, copier: Copier, settings: EngineSettings) -> None:
    """Before its first request. With none configured, it can still trade pages with peers."""
    store, disk, identity = None, settings.kv_disk, engine.worker_info.worker_identity
    if disk.path and identity:
        limit = math.ceil(disk.gb * _GIB) if disk.gb else None
        folder = Folder(
            disk.path, limit, disk.lifetime_s, PageChecksum(identity, copier.page_bytes)
        )
        store = FolderStore(folder, copier)
    scheduler, costs, host_bytes = engine.scheduler, engine.costs, int(settings.kv_host_gb * _GIB)
    scheduler.tiers = Tiers(scheduler.cache, copier, lambda: costs.rates, host_bytes, store)
