"""What llama.cpp's converter does to each architecture's tensors, to be undone."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

_PAIR_NEIGHBOURS = ("llama", "mistral3", "granite", "granitemoe", "granitehybrid")
_TILE_VALUE_HEADS = ("qwen35", "qwen35moe")
_ADD_ONE_TO_NORMS = ("gemma3", *_TILE_VALUE_HEADS)
_ROTATED = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
_ROW_FOR_EACH_VALUE = ("in_proj_qkv", "in_proj_z", "conv1d")
_ROW_FOR_EACH_HEAD = ("in_proj_a", "in_proj_b", "A_log", "dt_bias")


@dataclass(frozen=True)
class Conventions:
    """Names are transformers'. An order lists the stored place of each of the original's."""

    architecture: str
    config: PreTrainedConfig

    def row_order(self, name: str, count: int) -> Tensor | None:
        module = name.split(".")[3] if name.count(".") > 2 else ""
        if self.architecture in _PAIR_NEIGHBOURS and module in _ROTATED:
            heads = getattr(self.config, _ROTATED[module])
            return torch.arange(count).view(heads, -1, 2).mT.flatten()
        if self._tiles and module in (*_ROW_FOR_EACH_VALUE, *_ROW_FOR_EACH_HEAD):
            values = self._value_heads(module in _ROW_FOR_EACH_VALUE)
            before = count - len(values)  # the queries and keys
            return torch.cat([torch.arange(before), before + values])
        return None

    def column_order(self, name: str) -> Tensor | None:
        return self._value_heads(True) if self._tiles and ".out_proj." in name else None

    def original_values(self, name: str, stored: Tensor) -> Tensor:
        if name.endswith(".A_log"):
            return (-stored).log()
        is_norm = name.endswith("norm.weight") and ".linear_attn." not in name
        return stored - 1 if is_norm and self.architecture in _ADD_ONE_TO_NORMS else stored

    @property
    def _tiles(self) -> bool:
        """Value heads that share a key head are neighbours in the original, and not in the file."""
        config = self.config
        tiling = self.architecture in _TILE_VALUE_HEADS
        return tiling and config.linear_num_value_heads != config.linear_num_key_heads

    def _value_heads(self, whole: bool) -> Tensor:
        config = self.config
        size = config.linear_value_head_dim if whole else 1
        places = torch.arange(config.linear_num_value_heads * size)
        return places.view(-1, config.linear_num_key_heads, size).transpose(0, 1).flatten()
