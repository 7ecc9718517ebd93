"""The memory that a model takes, from its config and its files' headers. No weight is read."""

import re
from dataclasses import dataclass
from math import prod
from typing import Self

import torch

from ..configs.engine import EngineSettings
from .models.checkpoint import Checkpoint
from .models.checkpoint.gguf.checkpoint import GgufCheckpoint
from .models.layout import CacheLayout
from .models.loading.opening import at_load, weight_dtype
from .models.spec import ModelSpec
from .protocol.card import Capacity

_BITS_AT_LOAD = {"q8_0": 8.5, "q4_0": 4.5}
_TABLE = re.compile(r"(embed_tokens\w*|embeddings|lm_head)\.weight")


@dataclass(frozen=True)
class Footprint:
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
        weight_type, weight_bytes = _weights(checkpoint, model, settings, dtype)
        scaled = settings.kv_cache_dtype == "int8"
        layout = CacheLayout.of(model.caches, scaled)
        kv = dtype if settings.kv_cache_dtype == "auto" else getattr(torch, settings.kv_cache_dtype)
        token_bytes = layout.block_values(1) * len(layout.windows) * kv.itemsize
        return cls(
            sum(sizes.values()),
            weight_type,
            weight_bytes,
            token_bytes,
            model.states.slot_bytes,
            model,
        )

    def tokens_in(self, memory_bytes: float) -> int:
        """That can be cached beside the weights and one sequence's state."""
        spare = max(0, int(memory_bytes) - self.weight_bytes - self.state_bytes)
        return (
            spare // self.token_bytes if self.token_bytes else spare and self.model.context_tokens
        )

    def longest_context_in(self, memory_bytes: float, block_size: int, step_tokens: int) -> int:
        """Windowed layers let one sequence be longer than that."""
        windows = self.model.layout.windows
        blocks = self.tokens_in(memory_bytes) // block_size * len(windows)
        capacity = Capacity(self.model.context_tokens, 1, step_tokens, blocks, block_size, windows)
        return 1 + capacity.most_new_tokens(1, 1)


def _dtype(checkpoint: Checkpoint, setting: str) -> torch.dtype:
    if setting != "auto" or isinstance(checkpoint, GgufCheckpoint):
        return weight_dtype(checkpoint, setting)
    declared = checkpoint.config.get_text_config().dtype or checkpoint.config.dtype
    return (
        declared if isinstance(declared, torch.dtype) and declared.itemsize > 1 else torch.bfloat16
    )


def _weights(
    checkpoint: Checkpoint, model: ModelSpec, settings: EngineSettings, dtype: torch.dtype
) -> tuple[str, int]:
    quantise, declared = at_load(checkpoint, settings.quantization), checkpoint.quantisation
    if isinstance(checkpoint, GgufCheckpoint):
        tensors = checkpoint.file.tensors.values()
        kinds = sorted({tensor.type for tensor in tensors if len(tensor.shape) > 1})
        if not (quantise and set(kinds) <= {"F32", "F16", "BF16"}):
            return ", ".join(kinds), sum(tensor.size for tensor in tensors)

    def bits(name: str, shape: tuple[int, ...]) -> float:
        if len(shape) == 1:
            return 32
        is_table = bool(_TABLE.fullmatch(name))
        multiplies = name.startswith("lm_head") or not is_table
        if declared and multiplies and (stored := declared.bits_of(name.removesuffix(".weight"))):
            return stored
        if quantise and shape[-1] % 32 == 0:
            return _BITS_AT_LOAD["q8_0" if is_table else quantise]
        return 8 * dtype.itemsize

    total = sum(prod(shape) * bits(name, shape) for name, shape in model.weight_shapes().items())
    kind = declared.method if declared else quantise or str(dtype).removeprefix("torch.")
    return kind, int(total / 8)
