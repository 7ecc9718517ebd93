"""Translates the files of Ollama's own converter into what llama.cpp's would have written.

Ollama keeps a model's vision and audio towers in the same file, and names some keys and tensors in
its own way. The towers are left out, so such a file serves only text. Only the architectures whose
differences are known are translated; the towers of any other are refused as unknown tensors.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

_TOWERS = ("v.", "mm.", "a.", "mtp.", "model.vision_tower.")
_TOKENIZER = "tokenizer.ggml."


class Contents(Protocol):
    """The parts of a `GgufFile` that a translation reads and changes."""

    architecture: str
    metadata: dict[str, Any]
    tensors: dict[str, Any]


def translate(file: Contents) -> None:
    """Change the file's keys and tensor names in place, if it is one of Ollama's."""
    towers = [name for name in file.tensors if name.startswith(_TOWERS)]
    if file.architecture == "gptoss":
        _gpt_oss(file)
    elif towers and file.architecture in _WITH_TOWERS:
        for name in towers:
            del file.tensors[name]
        _WITH_TOWERS[file.architecture](file)


def _gpt_oss(file: Contents) -> None:
    if "blk.0.ffn_gate_up_exps.weight" in file.tensors:
        raise ValueError("is one of Ollama's first gptoss files, with interleaved experts")
    file.architecture = "gpt-oss"
    file.metadata = {re.sub(r"^gptoss\.", "gpt-oss.", key): x for key, x in file.metadata.items()}
    _rename_tensors(
        file,
        {
            "attn_out.weight": "attn_output.weight",
            "attn_out.bias": "attn_output.bias",
            "attn_sinks": "attn_sinks.weight",
            "ffn_norm.weight": "post_attention_norm.weight",
        },
    )
    if gates := file.tensors.get("blk.0.ffn_gate_exps.weight"):
        _set_defaults(file, {"expert_feed_forward_length": gates.shape[1]})
    _set_defaults(file, {"rope.scaling.type": "yarn"})
    _name_split_rule(file, "gpt-4o")


def _gemma3(file: Contents) -> None:
    # With `rope.global.freq_base`, the config gains the scaling that these files leave out.
    base = file.metadata.get("gemma3.rope.freq_base", 1e6)
    _set_defaults(file, {"rope.global.freq_base": base, "attention.layer_norm_rms_epsilon": 1e-6})
    if table := file.tensors.get("token_embd.weight"):  # the image token has no embedding
        for key in (_TOKENIZER + name for name in ("tokens", "scores", "token_type")):
            if key in file.metadata:
                file.metadata[key] = file.metadata[key][: table.shape[0]]


def _gemma4(file: Contents) -> None:
    _rename_tensors(file, {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"})
    file.metadata.setdefault(_TOKENIZER + "add_space_prefix", False)


def _mistral3(file: Contents) -> None:
    keys = {
        "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
        "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
        "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
        "attention.temperature_scale": "rope.scaling_beta",
    }
    _set_defaults(file, {key: file.metadata.get(f"mistral3.{own}") for key, own in keys.items()})
    _name_split_rule(file, "tekken")


def _qwen3_vl(file: Contents) -> None:
    _name_split_rule(file, "qwen2")


def _qwen3_5(file: Contents) -> None:
    if file.metadata.get(f"{file.architecture}.ssm.v_head_reordered") is False:
        raise ValueError("has ssm.v_head_reordered False, which is not supported")
    _rename_tensors(file, {"ssm_dt": "ssm_dt.bias"})
    _name_split_rule(file, "qwen35")


_WITH_TOWERS: dict[str, Callable[[Contents], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    "qwen3vl": _qwen3_vl,
    "qwen3vlmoe": _qwen3_vl,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
}


def _set_defaults(file: Contents, values: Mapping[str, Any]) -> None:
    """Add those of the architecture's keys that the file lacks. None adds nothing."""
    for key, value in values.items():
        if value is not None:
            file.metadata.setdefault(f"{file.architecture}.{key}", value)


def _name_split_rule(file: Contents, rule: str) -> None:
    """Name the tokenizer's splitting rule, which Ollama's engine knows from the architecture."""
    if file.metadata.get(_TOKENIZER + "pre") in (None, "", "default"):
        file.metadata[_TOKENIZER + "pre"] = rule


def _rename_tensors(file: Contents, names: Mapping[str, str]) -> None:
    """Rename tensors in every layer, by their names within a layer."""
    for old in list(file.tensors):
        *layer, name = old.split(".", 2)
        if name in names:
            new = ".".join([*layer, names[name]])
            file.tensors[new] = replace(file.tensors.pop(old), name=new)
