"""A GGUF file's keys as the config that transformers would have, by `general.architecture`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..files import ModelError
from .file import GgufFile

Config = dict[str, Any]

ROTARY_DIVISORS = "rope_freqs.weight"


class Keys:
    """The keys under the architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self._prefix = file, file.architecture + "."

    def __getitem__(self, key: str) -> Any:
        return self.file.require(self._prefix + key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.metadata.get(self._prefix + key, default)

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.file.tensors)

    def floats(self, name: str) -> list[float]:
        return np.frombuffer(self.file.tensors[name].rows(0, 1), np.float32).tolist()

    @property
    def layers(self) -> int:
        """Without those that only predict further tokens."""
        return self["block_count"] - self.get("nextn_predict_layers", 0)

    @property
    def head_size(self) -> int:
        usual = self["embedding_length"] // self["attention.head_count"]
        return self.get("attention.key_length", usual)


def _rope(keys: Keys) -> Config:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    if (kind := keys.get("rope.scaling.type", "none")) != "none":
        names = {
            "factor": "factor",
            "original_max_position_embeddings": "original_context_length",
            "attention_factor": "yarn_attn_factor",
            "beta_fast": "yarn_beta_fast",
            "beta_slow": "yarn_beta_slow",
            "truncate": "yarn_truncate",
        }
        given = {field: keys.get(f"rope.scaling.{key}") for field, key in names.items()}
        rope |= {"rope_type": kind} | {k: v for k, v in given.items() if v is not None}
    if (share := keys.get("rope.dimension_count", keys.head_size) / keys.head_size) != 1:
        rope["partial_rotary_factor"] = share
    return rope


def _common(keys: Keys, model_type: str, **own: Any) -> Config:
    tokens = keys.file.require("tokenizer.ggml.tokens")
    table = keys.file.tensors.get("token_embd.weight")
    return {
        "model_type": model_type,
        "vocab_size": table.shape[0] if table else len(tokens),
        "tie_word_embeddings": "output.weight" not in keys.file.tensors,
        "num_hidden_layers": keys.layers,
        "max_position_embeddings": keys["context_length"],
        "hidden_size": keys["embedding_length"],
        "intermediate_size": keys.get("feed_forward_length"),
        "num_attention_heads": keys["attention.head_count"],
        "num_key_value_heads": keys.get("attention.head_count_kv", keys["attention.head_count"]),
        "head_dim": keys.head_size,
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(keys),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    } | own


def _experts(keys: Keys, count: str = "num_local_experts") -> Config:
    return {count: keys["expert_count"], "num_experts_per_tok": keys["expert_used_count"]}


def _llama(keys: Keys) -> Config:
    """Mistral and Mixtral too. The file keeps no sliding window."""
    if keys.get("expert_count"):
        return _common(keys, "mixtral", sliding_window=None, **_experts(keys))
    if ROTARY_DIVISORS in keys.file.tensors:  # Llama 3's scaling
        return _common(keys, "llama", rope_divisors=keys.floats(ROTARY_DIVISORS))
    return _common(keys, "llama")


def _gemma3(keys: Keys) -> Config:
    """The file keeps neither the attention's scale nor the layers' pattern."""
    window, is_27b = keys.get("attention.sliding_window"), keys.layers == 62
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10000.0)}
    width = keys["embedding_length"] // keys["attention.head_count"] if is_27b else keys.head_size
    return _common(
        keys,
        "gemma3_text",
        sliding_window=window,
        layer_types=_layer_types([window and (n + 1) % 6 for n in range(keys.layers)]),
        rope_parameters={"full_attention": _rope(keys), "sliding_attention": local},
        query_pre_attn_scalar=width,
        final_logit_softcapping=keys.get("final_logit_softcapping"),
    )


def _layer_types(windowed: list) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in windowed]


def _granite_scales(keys: Keys) -> Config:
    return {
        "attention_multiplier": keys.get("attention.scale") or keys.head_size**-0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys.get("logit_scale") or 1.0,
    }


FAMILIES: dict[str, Callable[[Keys], Config]] = {
    "llama": _llama,
    "qwen2": lambda keys: _common(keys, "qwen2"),
    "qwen3": lambda keys: _common(keys, "qwen3"),
    "gemma3": _gemma3,
    "granite": lambda keys: _common(keys, "granite", **_granite_scales(keys)),
    "granitemoe": lambda keys: _common(
        keys, "granitemoe", **_granite_scales(keys), **_experts(keys)
    ),
}


def read_config(file: GgufFile) -> Config:
    if file.architecture not in FAMILIES:
        raise ModelError(
            f"{file.name} has the GGUF architecture {file.architecture!r}; "
            f"supported: {', '.join(FAMILIES)}"
        )
    keys = Keys(file)
    if keys.get("attention.causal") is False or keys.get("pooling_type"):
        raise ModelError(f"{file.name} is an embedder or a reranker, which need safetensors")
    try:
        return FAMILIES[file.architecture](keys)
    except (TypeError, ZeroDivisionError, LookupError) as error:
        raise ModelError(f"{file.name} has unusable {file.architecture} keys: {error}") from error


def read_sampling(file: GgufFile) -> Config:
    """What the converter kept of generation_config.json."""
    names = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
    names |= {name: name for name in ("top_k", "top_p", "min_p")}
    given = {field: file.metadata.get(f"general.sampling.{key}") for field, key in names.items()}
    given = {field: value for field, value in given.items() if value is not None}
    return given and given | {"do_sample": True}
