"""Translates the GGUF keys that all architectures share into transformers' config fields."""

from typing import Any

import numpy as np

from ..file import GgufFile

Config = dict[str, Any]

FULL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"
ROTARY_DIVISORS = "rope_freqs.weight"


class Metadata:
    """A GGUF file's keys under its architecture's name, such as `llama.block_count`."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self._prefix = file.architecture + "."

    def __getitem__(self, key: str) -> Any:
        return self.file.require(self._prefix + key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(self._prefix + key, default)

    def present_fields(self, prefix: str, **field_keys: str) -> Config:
        """Return the config fields whose keys the file has. Each key follows `prefix`."""
        values = {field: self.get(prefix + key) for field, key in field_keys.items()}
        return {field: value for field, value in values.items() if value is not None}

    def per_layer(self, key: str, default: Any = None) -> list:
        """Return a key's value for each layer. The file may hold one value for all layers."""
        value = self[key] if default is None else self.get(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def layers_with(self, tensor: str) -> list[int]:
        """Return the numbers of the layers that have this tensor."""
        return [
            layer for layer in range(self.layers) if f"blk.{layer}.{tensor}" in self.file.tensors
        ]

    def floats(self, tensor: str) -> list[float]:
        """Return the values of a small float32 tensor."""
        stored = self.file.tensors[tensor]
        return np.frombuffer(stored.rows(0, 1), np.float32, stored.shape[-1]).tolist()

    @property
    def layers(self) -> int:
        """The number of layers, without those for multi-token prediction."""
        if (count := self["block_count"]) > len(self.file.tensors):
            raise ValueError(f"block_count is {count}, which is more than its tensors")
        return count - self.get("nextn_predict_layers", 0)

    @property
    def head_size(self) -> int:
        usual = self["embedding_length"] // self["attention.head_count"]
        return self.get("attention.key_length", usual)


def rope_parameters_of(metadata: Metadata, head_size: int | None = None) -> Config:
    """Return the config's `rope_parameters`."""
    parameters = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", 10000.0)}
    # As in llama.cpp, a factor with no type is linear, and old files give it another key.
    kind = metadata.get("rope.scaling.type", "linear")
    factor = metadata.get("rope.scaling.factor") or metadata.get("rope.scale_linear")
    if kind != "none" and (factor or kind != "linear"):
        parameters["rope_type"] = kind
        if factor:
            parameters["factor"] = float(factor)
    if kind not in ("none", "linear"):
        parameters |= metadata.present_fields(
            "rope.scaling.",
            original_max_position_embeddings="original_context_length",
            beta_fast="yarn_beta_fast",
            beta_slow="yarn_beta_slow",
            truncate="yarn_truncate",
        )
        # The converter writes either of two fields here. `attention_factor` is YaRN's whole
        # amplitude, which exceeds 1. `attn_factor` is a correction of at most 1, which neither
        # transformers nor llama.cpp applies.
        if (amplitude := metadata.get("rope.scaling.yarn_attn_factor", 1)) > 1:
            parameters["attention_factor"] = amplitude
    size = head_size or metadata.head_size
    return parameters | {"partial_rotary_factor": metadata.get("rope.dimension_count", size) / size}


def window_fields(metadata: Metadata) -> Config:
    """Return the sliding-window fields, for a family whose files may or may not have a window."""
    window = metadata.get("attention.sliding_window")
    if not window or window >= metadata["context_length"]:
        return {"sliding_window": None}
    # The pattern is a list that says whether each layer slides, or a number n, which means that
    # every n-th layer does not. Without a pattern, all layers slide.
    pattern = metadata.get("attention.sliding_window_pattern", 0)
    if not isinstance(pattern, list):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(metadata.layers)]
    return {
        "sliding_window": window,
        "use_sliding_window": True,
        "layer_types": [SLIDING if pattern[layer] else FULL for layer in range(metadata.layers)],
    }


def base_config(metadata: Metadata, model_type: str, **fields: Any) -> Config:
    """Return the config fields that all families have, updated with the family's own `fields`."""
    tokens = metadata.file.require("tokenizer.ggml.tokens")
    heads = metadata["attention.head_count"]
    table = metadata.file.tensors.get("token_embd.weight")
    rms_eps_key = "attention.layer_norm_rms_epsilon"
    return {
        "model_type": model_type,
        "vocab_size": table.shape[0] if table else len(tokens),
        "tie_word_embeddings": "output.weight" not in metadata.file.tensors,
        "num_hidden_layers": metadata.layers,
        "max_position_embeddings": metadata["context_length"],
        "hidden_size": metadata["embedding_length"],
        "intermediate_size": max(metadata.per_layer("feed_forward_length", 0)),
        "num_attention_heads": heads,
        "num_key_value_heads": max(metadata.per_layer("attention.head_count_kv", heads)) or heads,
        "head_dim": metadata.head_size,
        "rms_norm_eps": metadata.get("attention.layer_norm_epsilon") or metadata[rms_eps_key],
        "rope_parameters": rope_parameters_of(metadata),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    } | fields


def expert_fields(metadata: Metadata, count: str = "num_local_experts") -> Config:
    """Return the fields of a mixture of experts. `count` is the family's name for their number."""
    sizes = metadata.present_fields("expert_", moe_intermediate_size="feed_forward_length")
    return {
        count: metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
    } | sizes


def sigmoid_expert_fields(metadata: Metadata) -> Config:
    """Return the fields of DeepSeek-V3's mixture of experts.

    Not every converter writes the gating function, so a sigmoid is told by the router's bias.
    """
    return expert_fields(metadata, "n_routed_experts") | {
        "scoring_func": "sigmoid" if metadata.layers_with("exp_probs_b.bias") else "softmax",
        "n_shared_experts": metadata.get("expert_shared_count", 0),
        "n_group": metadata.get("expert_group_count") or 1,
        "topk_group": metadata.get("expert_group_used_count") or 1,
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "routed_scaling_factor": metadata.get("expert_weights_scale") or 1.0,
    }
