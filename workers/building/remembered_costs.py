"""Keeps a worker's timed steps in the start cache, so that its next start need not time them."""

import os
import socket
import time
from dataclasses import dataclass

import msgspec
import torch

from ...configs.engine import EngineSettings
from ..engine.warmup import Timings, TimingStore
from ..models.checkpoint import Checkpoint
from ..models.checkpoint.digest import digest_value
from ..models.identity import CODE, LIBRARIES
from ..runner.runner import ModelRunner
from .start_cache import StartCache

# Steps that were timed on a busy machine must not mislead workers for ever.
_MAX_AGE_S = 24 * 3600


def timing_store(
    settings: EngineSettings, checkpoint: Checkpoint, runner: ModelRunner
) -> TimingStore | None:
    """Return the store for this runner on this machine, or None if it must time its steps.

    A GPU needs those steps to warm up, and the speed of several ranks depends on where they are.
    """
    kernels = runner.decoder.kernels
    if kernels.name != "cpu" or settings.ranks > 1 or not (cache := StartCache.open()):
        return None
    machine = socket.gethostname(), os.cpu_count(), torch.get_num_threads()
    engine = settings.model_dump(mode="json", include=set(EngineSettings.model_fields))
    key = digest_value(["timings", checkpoint.version.id, engine, machine, CODE, LIBRARIES])
    return _RememberedTimings(cache, key)


@dataclass(frozen=True)
class _RememberedTimings:
    cache: StartCache
    key: str

    def load(self) -> Timings | None:
        contents = self.cache.read(self.key)
        if contents is None:
            return None
        timed_at_s, timings = msgspec.msgpack.decode(contents, type=tuple[float, Timings])
        return timings if 0 <= time.time() - timed_at_s < _MAX_AGE_S else None

    def save(self, timings: Timings) -> None:
        self.cache.write(self.key, [memoryview(msgspec.msgpack.encode((time.time(), timings)))])
