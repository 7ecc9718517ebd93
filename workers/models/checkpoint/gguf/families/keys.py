"""The keys that all architectures share, as the config fields that transformers would have."""

from typing import Any

import numpy as np

from ..file import GgufFile

Config = dict[str, Any]

FULL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"
ROTARY_DIVISORS = "rope_freqs.weight"


class Metadata:
    """The keys under the architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self._prefix = file.architecture + "."

    def __getitem__(self, key: str) -> Any:
        return self.file.require(self._prefix + key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(self._prefix + key, default)

    def given(self, prefix: str, **keys: str) -> Config:
        """Each field whose key the file has."""
        values = {field: self.get(prefix + key) for field, key in keys.items()}
        return {field: value for field, value in values.items() if value is not None}

    def by_layer(self, key: str, default: Any = None) -> list:
        """The file has one value for all layers, or one for each."""
        value = self[key] if default is None else self.get(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def layers_with(self, tensor: str) -> list[int]:
        return [n for n in range(self.layers) if f"blk.{n}.{tensor}" in self.file.tensors]

    def floats(self, tensor: str) -> list[float]:
        stored = self.file.tensors[tensor]
        return np.frombuffer(stored.rows(0, 1), np.float32, stored.shape[-1]).tolist()

    @property
    def layers(self) -> int:
        """Without those that only predict further tokens."""
        if (count := self["block_count"]) > len(self.file.tensors):
            raise ValueError(f"block_count is {count}, which is more than its tensors")
        return count - self.get("nextn_predict_layers", 0)

    @property
    def head_size(self) -> int:
        usual = self["embedding_length"] // self["attention.head_count"]
        return self.get("attention.key_length", usual)


def rope(keys: Metadata, head_size: int | None = None) -> Config:
    parameters = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    # As in llama.cpp, a factor with no type is linear, and old files give it another key.
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear")
    if kind != "none" and (factor or kind != "linear"):
        parameters |= {"rope_type": kind} | ({"factor": float(factor)} if factor else {})
    if kind not in ("none", "linear"):
        parameters |= keys.given(
            "rope.scaling.",
            original_max_position_embeddings="original_context_length",
            beta_fast="yarn_beta_fast",
            beta_slow="yarn_beta_slow",
            truncate="yarn_truncate",
        )
        # The converter writes either of two fields here. `attention_factor` is YaRN's whole
        # amplitude, which exceeds 1. `attn_factor` is a correction of at most 1, which neither
        # transformers nor llama.cpp applies.
        if (amplitude := keys.get("rope.scaling.yarn_attn_factor", 1)) > 1:
            parameters["attention_factor"] = amplitude
    size = head_size or keys.head_size
    return parameters | {"partial_rotary_factor": keys.get("rope.dimension_count", size) / size}


def windows(keys: Metadata) -> Config:
    """For the families whose files may or may not have a sliding window."""
    window = keys.get("attention.sliding_window")
    if not window or window >= keys["context_length"]:
        return {"sliding_window": None}
    # The pattern says of each layer whether it slides, or that every n-th layer does not.
    pattern = keys.get("attention.sliding_window_pattern", 0)
    if not isinstance(pattern, list):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(keys.layers)]
    return {
        "sliding_window": window,
        "use_sliding_window": True,
        "layer_types": [SLIDING if pattern[layer] else FULL for layer in range(keys.layers)],
    }


def common(keys: Metadata, model_type: str, **own: Any) -> Config:
    tokens = keys.file.require("tokenizer.ggml.tokens")
    heads = keys["attention.head_count"]
    table = keys.file.tensors.get("token_embd.weight")
    eps = "attention.layer_norm_rms_epsilon"
    return {
        "model_type": model_type,
        "vocab_size": table.shape[0] if table else len(tokens),
        "tie_word_embeddings": "output.weight" not in keys.file.tensors,
        "num_hidden_layers": keys.layers,
        "max_position_embeddings": keys["context_length"],
        "hidden_size": keys["embedding_length"],
        "intermediate_size": max(keys.by_layer("feed_forward_length", 0)),
        "num_attention_heads": heads,
        "num_key_value_heads": max(keys.by_layer("attention.head_count_kv", heads)) or heads,
        "head_dim": keys.head_size,
        "rms_norm_eps": keys.get("attention.layer_norm_epsilon") or keys[eps],
        "rope_parameters": rope(keys),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    } | own


def experts(keys: Metadata, count: str = "num_local_experts") -> Config:
    sizes = keys.given("expert_", moe_intermediate_size="feed_forward_length")
    return {count: keys["expert_count"], "num_experts_per_tok": keys["expert_used_count"]} | sizes


def sigmoid_experts(keys: Metadata) -> Config:
    """DeepSeek-V3's. Not every converter has written the gating function, but its bias shows."""
    return experts(keys, "n_routed_experts") | {
        "scoring_func": "sigmoid" if keys.layers_with("exp_probs_b.bias") else "softmax",
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
    }
