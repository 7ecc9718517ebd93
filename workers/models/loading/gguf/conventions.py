"""Undoes what llama.cpp's converter does to each architecture's tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

# For these architectures, the converter interleaves the rotary pairs of queries and keys.
_INTERLEAVE_ROTARY = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
# For these, it reorders the delta net's value heads.
_REORDER_VALUE_HEADS = ("qwen35", "qwen35moe")
_ADD_ONE_TO_NORMS = ("gemma2", "gemma3", *_REORDER_VALUE_HEADS)
_ROTATED = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
_ROW_FOR_EACH_VALUE = ("in_proj_qkv", "in_proj_z", "conv1d")
_ROW_FOR_EACH_HEAD = ("in_proj_a", "in_proj_b", "A_log", "dt_bias")


@dataclass(frozen=True)
class Conventions:
    """The converter's changes to one model's tensors.

    Tensors go by transformers' names. An order lists, for each original row or column, its index in
    the file.
    """

    architecture: str
    config: PreTrainedConfig

    def row_order(self, name: str, count: int) -> Tensor | None:
        """Return the order of a tensor's `count` rows, or None if they are unchanged."""
        module = name.split(".")[3] if name.count(".") > 2 else ""
        if self.architecture in _INTERLEAVE_ROTARY and module in _ROTATED:
            heads = getattr(self.config, _ROTATED[module])
            return torch.arange(count).view(heads, -1, 2).mT.flatten()
        if self._reorders_value_heads and module in (*_ROW_FOR_EACH_VALUE, *_ROW_FOR_EACH_HEAD):
            values = self._value_order(module in _ROW_FOR_EACH_VALUE)
            before = count - len(values)  # the rows of queries and keys, which stay in place
            return torch.cat([torch.arange(before), before + values])
        return None

    def column_order(self, name: str) -> Tensor | None:
        """Return the order of a tensor's columns, or None if they are unchanged."""
        if self._reorders_value_heads and ".out_proj." in name:
            return self._value_order(per_value=True)
        return None

    def original_values(self, name: str, stored: Tensor) -> Tensor:
        """Undo the converter's arithmetic, which exponentiates A_log and adds 1 to norms."""
        if name.endswith(".A_log"):
            return (-stored).log()
        is_norm = name.endswith("norm.weight") and ".linear_attn." not in name
        return stored - 1 if is_norm and self.architecture in _ADD_ONE_TO_NORMS else stored

    @property
    def _reorders_value_heads(self) -> bool:
        """Whether value heads that share a key head, neighbours in the original, lie apart here."""
        config = self.config
        applies = self.architecture in _REORDER_VALUE_HEADS
        return applies and config.linear_num_value_heads != config.linear_num_key_heads

    def _value_order(self, per_value: bool) -> Tensor:
        """Return the order of the value heads, or with `per_value` of all their dimensions."""
        config = self.config
        size = config.linear_value_head_dim if per_value else 1
        indices = torch.arange(config.linear_num_value_heads * size)
        return indices.view(-1, config.linear_num_key_heads, size).transpose(0, 1).flatten()
