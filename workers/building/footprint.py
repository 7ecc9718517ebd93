"""Estimates a model's memory from its config and its files' headers, without reading weights."""

import re
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Self

import torch

from ...configs.engine import EngineSettings
from ...kernels.exchange import Rank
from ..common.protocol.worker_info import Capacity
from ..models.checkpoint import Checkpoint, GgufCheckpoint, ModelError
from ..models.checkpoint.gguf.file import FLOAT_TYPES, StoredTensor
from ..models.checkpoint.gguf.names import layer_of
from ..models.checkpoint.headers import main_dtype
from ..models.layers.experts import Router
from ..models.layers.linear import Linear
from ..models.layout import CacheLayout
from ..models.loading.gguf.blocks import LOADED_BITS
from ..models.loading.opening import at_load, weight_dtype
from ..models.loading.safetensors import DTYPES
from ..models.spec import ModelSpec
from ..models.stages import cut_into_stages

_BITS_AT_LOAD = {"q8_0": 8.5, "q4_0": 4.5}
_TABLE = re.compile(r"(embed_tokens\w*|embeddings|lm_head)\.weight")


@dataclass(frozen=True)
class Footprint:
    """A model's size. The byte counts, and `model`, describe the slice of the largest rank."""

    parameters: int
    weight_type: str
    weight_bytes: int
    token_bytes: int  # of KV, in all layers
    state_bytes: int  # of a sequence's recurrent state
    model: ModelSpec

    @classmethod
    def of(cls, checkpoint: Checkpoint, model: ModelSpec, settings: EngineSettings) -> Self:
        dtype = _dtype(checkpoint, settings.dtype)
        sizes = {name: prod(shape) for name, shape in model.weight_shapes().items()}
        quantise = at_load(checkpoint, settings.quantization)
        scaled = settings.kv_cache_dtype == "int8"
        ranks = settings.tensor_parallel_size
        rank_model = model.slice_of(Rank(0, ranks))
        layout = CacheLayout.of(rank_model.caches, scaled)
        states = rank_model.states
        stages = settings.pipeline_parallel_size
        if stages > 1:
            stage = cut_into_stages(model, stages, checkpoint.name)[0]
            layout = stage.cache_layout(layout)
            states = stage.state_layout(states)
        share = rank_share(model, ranks) * max(stage_shares(model, stages))
        kv = dtype if settings.kv_cache_dtype == "auto" else getattr(torch, settings.kv_cache_dtype)
        token_bytes = layout.block_values(1) * len(layout.windows) * kv.itemsize
        return cls(
            sum(sizes.values()),
            _weight_type(checkpoint, dtype, quantise),
            int(weight_bytes(checkpoint, model, dtype, quantise) * share),
            token_bytes,
            states.slot_bytes,
            rank_model,
        )

    def tokens_in(self, memory_bytes: float) -> int:
        """Return how many tokens of KV fit beside the weights and one sequence's state."""
        spare = max(0, int(memory_bytes) - self.weight_bytes - self.state_bytes)
        if not self.token_bytes:  # A model without attention keeps nothing for tensor token.
            return self.model.context_tokens if spare else 0
        return spare // self.token_bytes

    def longest_context_in(self, memory_bytes: float, block_size: int, step_tokens: int) -> int:
        """Return the longest sequence that fits. Sliding windows let it exceed `tokens_in`."""
        windows = self.model.layout.windows
        blocks = self.tokens_in(memory_bytes) // block_size * len(windows)
        capacity = Capacity(self.model.context_tokens, 1, step_tokens, blocks, block_size, windows)
        return 1 + capacity.max_new_tokens(1, 1)


def _dtype(checkpoint: Checkpoint, setting: str) -> torch.dtype:
    """Return the dtype of the weights that are not quantised."""
    if setting != "auto" or isinstance(checkpoint, GgufCheckpoint):
        return weight_dtype(checkpoint, setting)
    with suppress(ModelError):  # A lone config has no weights to look at.
        return DTYPES.get(main_dtype(checkpoint.tensor_headers()), torch.bfloat16)
    declared = checkpoint.config.get_text_config().dtype or checkpoint.config.dtype
    if isinstance(declared, torch.dtype) and declared.itemsize > 1:
        return declared
    return torch.bfloat16


def weight_bytes(
    checkpoint: Checkpoint, model: ModelSpec, dtype: torch.dtype, quantise: str | None
) -> int:
    """Return the size of all weights once loaded.

    `dtype` is that of the matrices that are quantised neither in the files nor as they load.
    """

    def plain_bits(shape: tuple[int, ...], is_table: bool) -> float:
        if len(shape) == 1:
            return 32
        if quantise and shape[-1] % 32 == 0:
            return _BITS_AT_LOAD["q8_0" if is_table else quantise]
        return 8 * dtype.itemsize

    def size(name: str, shape: tuple[int, ...]) -> float:
        is_table = bool(_TABLE.fullmatch(name))
        in_matmul = len(shape) > 1 and (name.startswith("lm_head") or not is_table)
        stored_bits = None
        if checkpoint.quantisation and in_matmul:
            stored_bits = checkpoint.quantisation.bits_of(name.removesuffix(".weight"))
        return prod(shape) * (stored_bits or plain_bits(shape, is_table)) / 8

    def stored_size(tensor: StoredTensor) -> float:
        if tensor.type in LOADED_BITS:
            return tensor.weights * LOADED_BITS[tensor.type] / 8
        if tensor.type not in FLOAT_TYPES:
            return tensor.size
        return tensor.weights * plain_bits(tensor.shape, layer_of(tensor.name) is None) / 8

    if not isinstance(checkpoint, GgufCheckpoint):
        return int(sum(size(name, shape) for name, shape in model.weight_shapes().items()))
    tensors = checkpoint.file.tensors.values()
    layers = len(model.layers)  # Any later layers in the file only draft, and are not loaded.
    return int(
        sum(stored_size(tensor) for tensor in tensors if (layer_of(tensor.name) or 0) < layers)
    )


def rank_share(model: ModelSpec, ranks: int) -> float:
    """Return the fraction of the weights that one of `ranks` ranks holds.

    Every rank repeats the vectors, the experts' routers, and KV heads that are too few to split.
    """
    shapes = model.weight_shapes()
    held = {name: prod(shape) / (ranks if len(shape) > 1 else 1) for name, shape in shapes.items()}
    for module in model.slice_of(Rank(0, ranks)).modules():
        if isinstance(module, Router):
            held |= {name: prod(shape) for name, shape in module.weight_shapes().items()}
        elif isinstance(module, Linear):
            for name in module.outputs:
                held[f"{name}.weight"] = len(module.held_rows(name)) * module.inputs
    return sum(held.values()) / sum(map(prod, shapes.values()))


def stage_shares(model: ModelSpec, stages: int) -> list[float]:
    """Return the fraction of the weights that each stage holds. Both ends hold a tied table."""
    if stages == 1:
        return [1.0]
    table = model.embeddings.own_tokens * model.hidden_size
    layers = [sum(map(prod, layer.weight_shapes().values())) for layer in model.layers]
    held = [
        sum(layers[index] for index in stage.layers) + table * (stage.is_first or stage.is_last)
        for stage in cut_into_stages(model, stages, "")
    ]
    whole = sum(map(prod, model.weight_shapes().values()))
    return [count / whole for count in held]


def _weight_type(checkpoint: Checkpoint, dtype: torch.dtype, quantise: str | None) -> str:
    """Name the weights' dtype or quantisation, for display."""
    plain = quantise or str(dtype).removeprefix("torch.")
    if not isinstance(checkpoint, GgufCheckpoint):
        return checkpoint.quantisation.method if checkpoint.quantisation else plain
    kinds = {tensor.type for tensor in checkpoint.file.tensors.values()}
    return ", ".join(sorted(kinds.difference(FLOAT_TYPES))) or plain
