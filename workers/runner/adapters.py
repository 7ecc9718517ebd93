"""A worker's LoRA adapters: a few in slots on the device, and a few more cached on the host."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock
from weakref import WeakValueDictionary

from ...configs.engine import LoraSettings
from ..common.adapter_files import AdapterError
from ..common.protocol.errors import InvalidRequest
from ..common.protocol.requests import Adapter
from ..models.decoder import Decoder
from ..models.lora import AdapterWeights, LoraBanks, lora_targets

ON_HOST_PER_SLOT = 4  # adapters cached in host memory, for each slot on the device


class Adapters:
    """Loads adapters and assigns their slots. Only `load` may run off the engine's thread."""

    def __init__(self, decoder: Decoder, settings: LoraSettings) -> None:
        self.targets = lora_targets(decoder.model, settings)
        self.resident: frozenset[bytes] = frozenset()  # the digests of those that have a slot
        self.load = lru_cache(ON_HOST_PER_SLOT * settings.max_resident)(self._load)
        self._dtype = decoder.kernels.weight_dtype
        self._banks = LoraBanks(decoder, self.targets, settings.max_resident)
        self._slot_count = settings.max_resident
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._in_use: WeakValueDictionary[bytes, AdapterWeights] = WeakValueDictionary()
        self._reading = Lock()  # a burst of requests reads its adapter once

    def slots(self, wanted: Sequence[bytes | None]) -> list[int] | None:
        """Give slots to the loaded adapters with these digests, and return the slot of each.

        A digest of None gets -1. If all of them are None, so is the result.
        """
        distinct = dict.fromkeys(filter(None, wanted))
        if not distinct:
            return None
        assert len(distinct) <= self._slot_count, "the scheduler admits no more"
        for digest in distinct:  # first, so that none of these is evicted for another
            if digest in self._slots:
                self._slots.move_to_end(digest)
        for digest in distinct:
            if digest not in self._slots:
                self._install(self._in_use[digest])
        return [self._slots[digest] if digest else -1 for digest in wanted]

    def absent(self, wanted: Sequence[bytes | None]) -> list[AdapterWeights]:
        """Return the loaded adapters that `slots` would have to copy to the device."""
        return [self._in_use[digest] for digest in set(filter(None, wanted)) - self.resident]

    def receive(self, adapters: Sequence[AdapterWeights]) -> None:
        """Register adapters that another rank has loaded, for as long as the caller holds them."""
        self._in_use.update({adapter.digest: adapter for adapter in adapters})

    def _install(self, adapter: AdapterWeights) -> None:
        if len(self._slots) == self._slot_count:
            _, slot = self._slots.popitem(last=False)
        else:
            slot = len(self._slots)
        self._banks.install(slot, adapter)
        self._slots[adapter.digest] = slot
        self.resident = frozenset(self._slots)

    def _load(self, adapter: Adapter) -> AdapterWeights:
        with self._reading:
            if weights := self._in_use.get(adapter.digest):
                return weights
            try:
                weights = AdapterWeights.read(
                    Path(adapter.path), adapter.digest, self.targets, self._dtype
                )
            except AdapterError as error:
                raise InvalidRequest(f"The adapter {adapter.name!r} {error}.", "model") from None
            self._in_use[adapter.digest] = weights
            return weights
