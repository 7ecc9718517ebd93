"""LoRA adapters as tensors: read to the host, then copied to a slot in every projection's bank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ...configs.engine import LoraSettings
from ...kernels.interface import LoraBank
from ..common.adapter_files import AdapterError, AdapterFiles, LoraModule
from ..common.protocol.worker_info import LoraTargets
from .checkpoint import ModelError
from .decoder import Decoder
from .layers.layer import Layer
from .layers.linear import Linear
from .loading.safetensors import DTYPES
from .spec import ModelSpec

Place = tuple[int, str]  # a layer, and a module's name within it


def lora_targets(model: ModelSpec, settings: LoraSettings) -> LoraTargets:
    layers: list[dict[str, tuple[int, int]]] = [{} for _ in model.layers]
    for (index, module), name, linear in _places(model.layers):
        layers[index][module] = linear.inputs, linear.outputs[name]
    return LoraTargets(tuple(layers), settings.max_rank)


def check_adapters(model: ModelSpec, settings: LoraSettings) -> None:
    """Of the config, so that one which cannot be served stops the start-up."""
    for name, folder in settings.adapters.items():
        try:
            AdapterFiles.read(Path(folder).expanduser()).modules(lora_targets(model, settings))
        except AdapterError as error:
            raise ModelError(f"adapter {name!r} in {folder} {error}") from None


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    digest: bytes
    factors: dict[Place, tuple[Tensor, Tensor]]  # down and up, laid out as in a bank

    @classmethod
    def read(cls, folder: Path, digest: bytes, targets: LoraTargets, dtype: torch.dtype) -> Self:
        files = AdapterFiles.read(folder)
        if files.digest() != digest:
            raise AdapterError("has changed on disk since it was loaded; load it again")
        return cls(digest, {(m.layer, m.name): _factors(m, dtype) for m in files.modules(targets)})


class Banks:
    """Gives each projection of a decoder room for `slots` adapters."""

    def __init__(self, decoder: Decoder, targets: LoraTargets, slots: int) -> None:
        device = decoder.kernels.device
        dtype = decoder.kernels.weight_dtype
        places = [each for each in _places(decoder.layers) if len(each[2].held_rows(each[1]))]
        self._ranks = torch.zeros(len(places), slots, dtype=torch.int32, device=device)
        self._banks: dict[Place, LoraBank] = {}
        self._outputs: dict[Place, Tensor | slice] = {}  # that this rank holds
        for (place, name, linear), ranks in zip(places, self._ranks, strict=True):
            held = linear.held_rows(name)
            self._outputs[place] = held if len(held) < linear.outputs[name] else slice(None)
            down, up = (
                torch.zeros(slots, targets.max_rank, size, dtype=dtype, device=device)
                for size in (linear.inputs, len(held))
            )
            linear.banks[name] = self._banks[place] = LoraBank(down, up, ranks)

    def install(self, slot: int, adapter: AdapterWeights) -> None:
        ranks = []
        for (place, bank), old in zip(
            self._banks.items(), self._ranks[:, slot].tolist(), strict=True
        ):
            factors = adapter.factors.get(place)
            rank = len(factors[0]) if factors else 0
            if factors:
                bank.down[slot, :rank] = factors[0]
                bank.up[slot, :rank] = factors[1][:, self._outputs[place]]
            if rank < old:
                bank.down[slot, rank:old] = bank.up[slot, rank:old] = 0
            ranks.append(rank)
        self._ranks[:, slot] = torch.tensor(ranks)


def _places(layers: Sequence[Layer]) -> Iterator[tuple[Place, str, Linear]]:
    for index, layer in enumerate(layers):
        for name, linear in layer.adapter_targets().items():
            yield (index, name.removeprefix(f"layers.{index}.")), name, linear


def _factors(module: LoraModule, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    down = _tensor(module.down).to(dtype)
    up = (_tensor(module.up).float().T * module.scaling).to(dtype).contiguous()
    if not (down.isfinite().all() and up.isfinite().all()):
        raise AdapterError(
            f"has weights that are not finite as {dtype}, in layer {module.layer}'s {module.name}"
        )
    return down, up


def _tensor(stored: dict[str, Any]) -> Tensor:
    values = torch.frombuffer(stored["data"], dtype=DTYPES[stored["dtype"]])
    return values.view(stored["shape"])
