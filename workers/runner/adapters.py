"""A worker's LoRA adapters: a few in slots on the device, and a few more cached on the host."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from threading import Lock
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ...configs.engine import LoraSettings
from ..common.adapter_files import INPUT_TABLE, OUTPUT_TABLE, AdapterError, refusing_request
from ..common.protocol.requests import Adapter
from ..models.decoder import Decoder
from ..models.layers.base import ForwardBatch
from ..models.lora import AdapterWeights, LoraBanks, lora_targets
from ..models.lora_tables import InputChange, OutputChange, changes_table, num_tokens

ON_HOST_PER_SLOT = 4  # adapters cached in host memory, for each slot on the device


class Adapters:
    """Loads adapters and assigns their slots. Only `load` may run off the engine's thread."""

    def __init__(self, decoder: Decoder, settings: LoraSettings) -> None:
        self.targets = lora_targets(decoder.model, settings)
        self.resident: frozenset[bytes] = frozenset()  # the digests of those that have a slot
        self.load = lru_cache(ON_HOST_PER_SLOT * settings.max_resident)(self._load)
        self._dtype = decoder.kernels.weight_dtype
        self._banks = LoraBanks(decoder, self.targets, settings.max_resident)
        self._decoder = decoder
        # By slot, for the few adapters that change the embeddings or the output layer.
        self._input_changes: dict[int, InputChange] = {}
        self._output_changes: dict[int, OutputChange] = {}
        self._step_slots: set[int] = set()  # those that the current step uses
        self._token_slots: Tensor | None = None  # the slot of each of its tokens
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
            self._step_slots = set()
            return None
        assert len(distinct) <= self._slot_count, "the scheduler admits no more"
        for digest in distinct:  # first, so that none of these is evicted for another
            if digest in self._slots:
                self._slots.move_to_end(digest)
        for digest in distinct:
            if digest not in self._slots:
                self._install(self._in_use[digest])
        self._step_slots = {self._slots[digest] for digest in distinct}
        return [self._slots[digest] if digest else -1 for digest in wanted]

    def adapt_embeddings(self, batch: ForwardBatch) -> None:
        """Change the embeddings that the decoder has just written for the step's `batch`."""
        self._token_slots = batch.adapters
        for slot in self._step_slots & self._input_changes.keys():
            assert batch.adapters is not None
            out = self._decoder.residual[: len(batch.tokens)]
            self._input_changes[slot].apply(batch.tokens, batch.adapters == slot, out)

    def logits(self, states: Tensor, rows: slice | Tensor, out: Tensor) -> None:
        """Write the logits of `states`, which are those of the step's tokens `rows`, to `out`."""
        decoder = self._decoder
        if not (slots := self._step_slots & self._output_changes.keys()):
            decoder.logits(states, out)
            return
        assert self._token_slots is not None
        changes = [(self._output_changes[slot], self._token_slots[rows] == slot) for slot in slots]
        decoder.embeddings.project(states, out)
        for change, own in changes:
            change.apply(states, own, out)
        decoder.embeddings.cap(out, decoder.kernels)
        unchanged = ~torch.stack([own for _, own in changes]).any(0)
        out[:, decoder.embeddings.own_tokens :].masked_fill_(unchanged[:, None], -math.inf)
        for change, own in changes:
            change.exclude_absent(own, out)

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
        self._input_changes.pop(slot, None)
        self._output_changes.pop(slot, None)
        embeddings = self._decoder.embeddings
        if embeddings.has_input and changes_table(adapter, INPUT_TABLE):
            self._input_changes[slot] = InputChange(adapter, self._decoder)
        adds_tokens = num_tokens(adapter, embeddings) > embeddings.own_tokens
        if embeddings.has_output and (adds_tokens or changes_table(adapter, OUTPUT_TABLE)):
            self._output_changes[slot] = OutputChange(adapter, self._decoder)
        self._slots[adapter.digest] = slot
        self.resident = frozenset(self._slots)

    def _load(self, adapter: Adapter) -> AdapterWeights:
        with self._reading:
            if weights := self._in_use.get(adapter.digest):
                return weights
            with refusing_request(adapter):
                weights = AdapterWeights.read(
                    Path(adapter.path), adapter.digest, self.targets, self._dtype
                )
                self._check_room(weights)
            self._in_use[adapter.digest] = weights
            return weights

    def _check_room(self, adapter: AdapterWeights) -> None:
        """Refuse an adapter whose tables might not fit a GPU, as the slots reserve no room for any.

        The loaded adapters with the largest tables could all be given slots at once.
        """
        device = self._decoder.kernels.device
        if device.type != "cuda" or not adapter.table_bytes:
            return
        sizes = sorted(each.table_bytes for each in (adapter, *self._in_use.values()))
        needed = sum(sizes[-self._slot_count :])
        if needed > (free := torch.cuda.mem_get_info(device)[0]):
            raise AdapterError(
                f"changes the embeddings or lm_head, and such adapters need {needed >> 20} MiB of "
                f"the GPU's memory, but {free >> 20} MiB is free; give the KV cache less memory, "
                "or lower lora.max_resident"
            )
