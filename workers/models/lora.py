"""Reads LoRA adapters into host tensors, and copies them into slots on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ...configs.engine import LoraSettings
from ...kernels.interface import LoraBank
from ..common.adapter_files import AdapterError, AdapterFiles, LoraModule, TableChange
from ..common.protocol.worker_info import LoraTargets, TableTargets
from .checkpoint import ModelError
from .checkpoint.adapter_tokenizer import check_tokenizer
from .decoder import Decoder
from .layers.layer import Layer
from .layers.linear import Linear
from .layers.per_layer import PerLayerInputs
from .loading.safetensors import DTYPES
from .spec import ModelSpec

Target = tuple[int, str]  # a layer's number, and a module's name within that layer
TABLES = -1  # stands for the layer in the targets of the embeddings and the output layer


def lora_targets(model: ModelSpec, settings: LoraSettings) -> LoraTargets:
    """Return the modules that an adapter may target, with their input and output sizes."""
    layers: list[dict[str, tuple[int, int]]] = [{} for _ in model.layers]
    for (index, module), name, linear in _linear_targets(model.layers):
        layers[index][module] = linear.inputs, linear.outputs[name]
    tables = None
    if any(layers):  # a model that runs on transformers' modules takes no adapters at all
        embeddings = model.embeddings
        tables = TableTargets(
            embeddings.name,
            embeddings.own_tokens,
            model.hidden_size,
            embeddings.tied,
            embeddings.spare_tokens,
        )
    return LoraTargets(tuple(layers), settings.max_rank, tables)


def spare_tokens(model: ModelSpec, settings: LoraSettings) -> int:
    """Return how many rows to add to the model's tables, for adapters' new tokens.

    An adapter holds no per-layer embeddings, so it cannot add tokens to a model that has those.
    """
    per_layer = any(isinstance(module, PerLayerInputs) for module in model.modules())
    return settings.extra_vocab_size if settings.enabled and not per_layer else 0


def check_adapters(model: ModelSpec, settings: LoraSettings) -> None:
    """Check the adapters in the settings, so that one that cannot be served stops the start."""
    for name, folder in settings.adapters.items():
        try:
            files = AdapterFiles.read(Path(folder).expanduser())
            files.modules(lora_targets(model, settings))
            check_tokenizer(files)
        except AdapterError as error:
            raise ModelError(f"adapter {name!r} in {folder} {error}") from None


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    """One adapter's weights, on the host."""

    digest: bytes
    # Down is [rank, inputs], and up is [rank, outputs], scaled. The input and the output table
    # may each have "END.lora" in that form, and "END.table" and "END.rows" as token ids and rows.
    factors: dict[Target, tuple[Tensor, Tensor]]

    @classmethod
    def read(cls, folder: Path, digest: bytes, targets: LoraTargets, dtype: torch.dtype) -> Self:
        """Read an adapter, and raise `AdapterError` if its files no longer have `digest`."""
        modules, changes = AdapterFiles.read_unchanged(folder, digest).parse(targets)
        factors = {(module.layer, module.name): _factors(module, dtype) for module in modules}
        for end, change in changes.items():
            for kind, pair in _table_pairs(change, dtype):
                factors[TABLES, f"{end}.{kind}"] = pair
        return cls(digest, factors)

    @property
    def table_bytes(self) -> int:
        """The size of its changes to the embeddings and the output layer."""
        pairs = (pair for (layer, _), pair in self.factors.items() if layer == TABLES)
        return sum(tensor.nbytes for pair in pairs for tensor in pair)


class LoraBanks:
    """Gives each linear layer of a decoder a bank with `slots` slots for adapters' weights."""

    def __init__(self, decoder: Decoder, targets: LoraTargets, slots: int) -> None:
        device = decoder.kernels.device
        dtype = decoder.kernels.weight_dtype
        # On several ranks, a small layer may leave this one without any of its outputs.
        held = [
            (target, name, linear)
            for target, name, linear in _linear_targets(decoder.layers)
            if len(linear.held_rows(name)) > 0
        ]
        # The LoRA rank of each slot's adapter in each layer, or 0 if it does not target the layer.
        self._ranks = torch.zeros(len(held), slots, dtype=torch.int32, device=device)
        self._banks: dict[Target, LoraBank] = {}
        self._held_outputs: dict[Target, Tensor | slice] = {}
        self._held_inputs: dict[Target, slice] = {}
        for (target, name, linear), ranks in zip(held, self._ranks, strict=True):
            rows = linear.held_rows(name)
            self._held_inputs[target] = slice(linear.held_inputs.start, linear.held_inputs.stop)
            self._held_outputs[target] = rows if len(rows) < linear.outputs[name] else slice(None)
            down, up = (
                torch.zeros(slots, targets.max_rank, size, dtype=dtype, device=device)
                for size in (len(linear.held_inputs), len(rows))
            )
            linear.banks[name] = self._banks[target] = LoraBank(down, up, ranks)

    def install(self, slot: int, adapter: AdapterWeights) -> None:
        """Copy an adapter into `slot` of every bank, and zero what is left of the last one."""
        old_ranks = self._ranks[:, slot].tolist()
        ranks = []
        for (target, bank), old_rank in zip(self._banks.items(), old_ranks, strict=True):
            factors = adapter.factors.get(target)
            rank = len(factors[0]) if factors else 0
            if factors:
                bank.down[slot, :rank] = factors[0][:, self._held_inputs[target]]
                bank.up[slot, :rank] = factors[1][:, self._held_outputs[target]]
            if rank < old_rank:
                bank.down[slot, rank:old_rank] = bank.up[slot, rank:old_rank] = 0
            ranks.append(rank)
        self._ranks[:, slot] = torch.tensor(ranks)


def _linear_targets(layers: Sequence[Layer]) -> Iterator[tuple[Target, str, Linear]]:
    """Yield each target with its full name in the checkpoint, and the `Linear` that holds it."""
    for index, layer in enumerate(layers):
        for name, linear in layer.adapter_targets().items():
            yield (index, name.removeprefix(f"layers.{index}.")), name, linear


def _factors(module: LoraModule, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    down = _tensor(module.down).to(dtype)
    up = (_tensor(module.up).float().T * module.scaling).to(dtype).contiguous()
    where = module.name if module.layer == TABLES else f"layer {module.layer}'s {module.name}"
    return _finite(down, where), _finite(up, where)


def _table_pairs(
    change: TableChange, dtype: torch.dtype
) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    if change.table:
        table = _finite(_tensor(change.table).to(dtype), "a table of tokens")
        yield "table", (torch.arange(len(table)), table)
    if change.trained:
        ids, rows = change.trained
        yield "rows", (torch.tensor(ids), _finite(_tensor(rows).to(dtype), "its trained tokens"))
    if change.lora:
        yield "lora", _factors(change.lora, dtype)


def _finite(weights: Tensor, where: str) -> Tensor:
    if not weights.isfinite().all():
        raise AdapterError(f"has weights that are not finite as {weights.dtype}, in {where}")
    return weights


def _tensor(stored: dict[str, Any]) -> Tensor:
    values = torch.frombuffer(stored["data"], dtype=DTYPES[stored["dtype"]])
    return values.view(stored["shape"])
