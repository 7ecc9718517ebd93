"""The table of native decoder families, by the config's `model_type`."""

from collections.abc import Callable

from transformers import CONFIG_MAPPING

from ..checkpoint import Checkpoint, ModelError
from ..spec import ModelSpec
from . import (
    bamba,
    deepseek_v3,
    gemma2,
    gemma3,
    gemma4,
    glm4,
    glm4_moe,
    gpt_oss,
    granite,
    granitemoehybrid,
    lara_mini,
    lfm2,
    llama,
    minimax_m2,
    ministral3,
    mistral,
    mixtral,
    nemotron_h,
    phi3,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from .config import ModelConfig, require

ARCHITECTURES: dict[str, Callable[[ModelConfig], ModelSpec]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": llama.describe,
    "qwen2_vl_text": llama.describe,
    "qwen2_5_vl_text": llama.describe,
    "qwen3": qwen3.describe,
    "qwen3_vl_text": qwen3.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_vl_moe_text": qwen3_moe.describe,
    "mixtral": mixtral.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe,
    "glm4_moe": glm4_moe.describe,
    "minimax_m2": minimax_m2.describe,
    "gpt_oss": gpt_oss.describe,
    "gemma2": gemma2.describe,
    "gemma3_text": gemma3.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe,
    "phi3": phi3.describe,
    "ministral3": ministral3.describe,
    "glm4": glm4.describe,
    "deepseek_v2": deepseek_v3.describe,
    "deepseek_v3": deepseek_v3.describe,
    "glm4_moe_lite": deepseek_v3.describe,
    "qwen3_next": qwen3_5.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe,
    "granitemoehybrid": granitemoehybrid.describe,
    "bamba": bamba.describe,
    "nemotron_h": nemotron_h.describe,
    "lfm2": lfm2.describe,
    "lfm2_moe": lfm2.describe,
    "lfm3": lfm2.describe,
    "lara_mini": lara_mini.describe,
    "smollm3": smollm3.describe,
}
WRAPPERS = (  # multimodal types, whose decoder's config is under `text_config`
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "idefics3",
    "kimi_k25",
    "llava",
    "mistral3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl_moe",
)
_HEADS = ("CausalLM", "ConditionalGeneration")


def describe(checkpoint: Checkpoint, model_impl: str = "auto") -> ModelSpec:
    """Describe the checkpoint's decoder from its config. Raises `ModelError` if unsupported.

    Under `auto`, a family that is not in the table runs through transformers' modules.
    """
    name = checkpoint.name
    raw_config = checkpoint.raw_config
    if index_topk := (raw_config.get("text_config") or raw_config).get("index_topk"):
        raise ModelError(
            f"model {name!r} has the architecture {raw_config.get('model_type')!r} with index_topk "
            f"{index_topk}; an indexer that chooses which keys to attend to is not supported"
        )
    if model_impl == "native" or (model_impl == "auto" and _is_native(checkpoint)):
        return _describe_native(checkpoint)
    if str(model_type := raw_config.get("model_type")) not in CONFIG_MAPPING:
        raise ModelError(
            f"model {name!r} has the architecture {model_type!r}, which is neither native nor in "
            "transformers, and a model's own code is never run"
        )
    from ..generic import probe  # transformers' modelling code takes seconds to import

    return probe.describe(checkpoint)


def _is_native(checkpoint: Checkpoint) -> bool:
    model_type = str(checkpoint.raw_config.get("model_type"))
    if model_type in WRAPPERS:
        model_type = checkpoint.config.get_text_config().model_type
    return model_type in ARCHITECTURES


def _describe_native(checkpoint: Checkpoint) -> ModelSpec:
    name = checkpoint.name
    raw_config = checkpoint.raw_config
    require(name, "the architecture", raw_config.get("model_type"), (*ARCHITECTURES, *WRAPPERS))
    for architecture in raw_config.get("architectures") or ():
        require(name, "the head", architecture.rpartition("For")[2], _HEADS)
    checkpoint.quantisation  # noqa: B018 (refuses a kind that cannot be read)
    text = checkpoint.config.get_text_config()
    require(name, "the text architecture", text.model_type, ARCHITECTURES)
    if text.is_heterogeneous and ARCHITECTURES[text.model_type] is not gemma4.describe:
        raise ModelError(f"model {name!r} has per_layer_config; supported only for Gemma 4")
    tied = getattr(checkpoint.config, "tie_word_embeddings", False)
    return ARCHITECTURES[text.model_type](ModelConfig(name, text, tied))
